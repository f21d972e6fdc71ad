"""Running a config once, to see whether the plugin is reached."""

from __future__ import annotations

import subprocess
import sys
from typing import Any

import torch

from .. import runtime
from ..errors import InputError
from ..heads.capture import Capture, CapturedImage, capture_candidates
from ..heads.hooks import HOOKS, PREDICT
from ..heads.twins import TWINS
from ..runtime.calls import PLUGIN, imported_modules
from ..runtime.common import explained
from ..runtime.sites import Site, twin_types

_SIDE = 512  # the smallest image that every served detector takes


def inspect(config: Any, checkpoint: str | None) -> tuple[str, CapturedImage, list[str]]:
    """Return the plugin's head's name, what it saw and its class names, or say what to change."""
    sites = runtime.head_sites(config)
    site = next((site for site in sites if site.has_plugin), None)
    if site is None:
        raise InputError(_advice(config, sites))
    # This process has imported the plugin, but tools/test.py will not unless the config says so.
    is_named = str(site.type).replace('mmdet.', '', 1) in TWINS
    if is_named and not _brings_plugin(imported_modules(config)):
        raise InputError(
            f'the config does not import the plugin. Add this line:\n\n{_import(config)}'
        )

    model = runtime.build_detector(config, checkpoint)
    # The detector alone, since a tracker round it wants a video.
    owned = ((m, part) for m in model.modules() for part in m.children() if type(part) is site.cls)
    detector, named = next(owned, (None, None))
    if detector is None or named is None:
        raise InputError(f'the plugin was not reached: the model builds no {site.cls.__name__}')
    head, names = named.postproc_profile.family(named).worker(), []
    if site.key != 'rpn_head':
        names = runtime.class_names(runtime.declared_names(config, 'test'), model, head)
    if checkpoint is None and hasattr(detector, 'rpn_head'):
        detector.rpn_head.init_weights()  # Sparse R-CNN's learned proposals must be boxes
    image = torch.randn(1, 3, _SIDE, _SIDE, generator=torch.Generator().manual_seed(0))
    with explained('cannot predict'), capture_candidates(
        [head], Capture()
    ) as capture, torch.no_grad():
        runtime.predict_tensor(detector, image, names or ['object'])
    if not capture.images:
        own_classes = (*named.postproc_profile.own_classes, *head.postproc_profile.own_classes)
        overrides = [
            f'{base.__name__}.{name}'
            for base in dict.fromkeys(own_classes)
            for name in (PREDICT, 'predict_bbox', 'simple_test_bboxes', *HOOKS)
            if name in vars(base)
        ]
        culprit = ' or '.join(overrides) or type(detector).__name__
        raise InputError(f'the plugin was not reached: {culprit} skips it. Let it call super()')
    return site.cls.__name__, capture.images[0], names


def _import(config: Any) -> str:
    return f'custom_imports = dict(imports={[*dict.fromkeys([*imported_modules(config), PLUGIN])]})'


def _advice(config: Any, sites: list[Site]) -> str:
    """The lines that turn a stock config's last head, and its RPN if that has one, into twins."""
    twins = twin_types(sites)
    if runtime.is_pure_python(config):
        where, lines = 'to the end of this config, or of one that reads it with read_base()', []
        for site, twin in twins.items():
            twin, place = twin.rpartition('.')[2], ''.join(f'[{k!r}]' for k in site.head[1:])
            lines += [f'from {PLUGIN} import {twin}', f'model{place}.update(type={twin})']
    else:
        change = ', '.join(f'{site.key}=dict(type={twin!r})' for site, twin in twins.items())
        for key in reversed(sites[0].detector[1:]):
            change = f'{key}=dict({change})'
        where, lines = 'to a config that has this one as its _base_', [_import(config)]
        lines.append(f'model = dict({change})')
    name = sites[0].cls.__name__
    return f'{name} is a stock head. Add these lines {where}:\n\n' + '\n'.join(lines)


def _brings_plugin(imports: list[str]) -> bool:
    if not imports or any(name.partition('.')[0] == PLUGIN for name in imports):
        return bool(imports)
    script = f'import sys; [*map(__import__, sys.argv[1:])]; sys.modules[{PLUGIN!r}]'
    done = subprocess.run([sys.executable, '-c', script, *imports], capture_output=True)
    return done.returncode == 0
