"""Running a config once, to see whether the plugin is reached."""

from __future__ import annotations

import subprocess
import sys
from typing import Any

import torch

from .. import runtime
from ..errors import InputError
from ..heads.asking import Answer, Request, asking
from ..heads.bases import Declarations
from ..heads.dialect import HOOKS, PREDICT
from ..heads.twins import TWINS
from ..runtime.calls import PLUGIN, imported_modules
from ..runtime.common import explained
from ..runtime.sites import Site

_SIDE = 512  # the smallest image that every served detector takes


def inspect(config: Any, checkpoint: str | None) -> tuple[Answer, list[str]]:
    """Return what the plugin's head saw and its class names, or say what to change."""
    site = runtime.head_site(config, ('bbox_head', 'rpn_head'))
    _check_config(config, site)
    model = runtime.build_detector(config, checkpoint)
    # The detector alone, since a tracker round it wants a video.
    owners = (m for m in model.modules() if isinstance(getattr(m, site.key, None), Declarations))
    detector = next(owners, None)
    if detector is None:
        raise InputError(f'the plugin was not reached: the model builds no {site.key} with it')
    head = getattr(detector, site.key)
    image = torch.randn(1, 3, _SIDE, _SIDE, generator=torch.Generator().manual_seed(0))
    with explained('cannot predict'), asking([head], Request()) as request, torch.no_grad():
        runtime.predict_tensor(detector, image)
    if not request.answers:
        overrides = [
            f'{base.__name__}.{name}'
            for base in head.postproc_profile.own_classes
            for name in (PREDICT, 'simple_test_bboxes', *HOOKS)
            if name in vars(base)
        ]
        culprit = ' or '.join(overrides) or type(detector).__name__
        raise InputError(f'the plugin was not reached: {culprit} skips it. Let it call super()')
    data_set = runtime.declared_names(config, 'test') if site.key != 'rpn_head' else []
    return request.answers[0], runtime.class_names(data_set, model, head)


def _check_config(config: Any, site: Site) -> None:
    imports = imported_modules(config)
    import_line = f'custom_imports = dict(imports={list(dict.fromkeys([*imports, PLUGIN]))})'
    if not site.has_plugin:
        twin = site.twin_type()
        if runtime.is_pure_python(config):
            twin, place = twin.rpartition('.')[2], ''.join(f'[{k!r}]' for k in site.head[1:])
            where = 'to the end of this config, or of one that reads it with read_base()'
            lines = f'from {PLUGIN} import {twin}\nmodel{place}.update(type={twin})'
        else:
            change = f'dict(type={twin!r})'
            for key in reversed(site.head[1:]):
                change = f'dict({key}={change})'
            where = 'to a config that has this one as its _base_'
            lines = f'{import_line}\nmodel = {change}'
        name = site.cls.__name__
        raise InputError(f'{name} is a stock head. Add these lines {where}:\n\n{lines}')
    # This process has imported the plugin, but tools/test.py will not unless the config says so.
    if str(site.type).replace('mmdet.', '', 1) in TWINS and not _brings_plugin(imports):
        raise InputError(f'the config does not import the plugin. Add this line:\n\n{import_line}')


def _brings_plugin(imports: list[str]) -> bool:
    if not imports or any(name.partition('.')[0] == PLUGIN for name in imports):
        return bool(imports)
    script = f'import sys; [*map(__import__, sys.argv[1:])]; sys.modules[{PLUGIN!r}]'
    done = subprocess.run([sys.executable, '-c', script, *imports], capture_output=True)
    return done.returncode == 0
