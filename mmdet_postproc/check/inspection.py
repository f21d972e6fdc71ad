"""Running a config once, to see whether the plugin is reached."""

from __future__ import annotations

import subprocess
import sys

import torch

from .. import runtime
from ..errors import InputError
from ..heads.capture import Capture, CapturedImage, capture_candidates
from ..heads.hooks import HOOKS, PREDICT
from ..heads.twins import TWINS
from ..runtime.calls import PLUGIN, imported_modules
from ..runtime.common import as_input_error
from ..runtime.sites import Site, twin_types

_IMAGE_SIZE = 512  # the smallest image that every supported detector accepts


def inspect(config: runtime.Config, checkpoint: str | None) -> tuple[str, CapturedImage, list[str]]:
    """Predict on one random image, and capture what the plugin did.

    Args:
        config: From ``runtime.load_config``.
        checkpoint: The weights, or None for an untrained model.

    Returns:
        The head's class name, the captured image with its options, and the class names.

    Raises:
        InputError: If the plugin did not run. The message says what to change.
    """
    sites = runtime.head_sites(config)
    site = next((site for site in sites if site.has_plugin), None)
    if site is None:
        raise InputError(_conversion_advice(config, sites))
    # This process has imported the plugin, but tools/test.py will not unless the config says so.
    is_twin = str(site.type).replace('mmdet.', '', 1) in TWINS
    if is_twin and not _imports_plugin(imported_modules(config)):
        raise InputError(
            'the config does not import the plugin. Add this line:\n\n'
            + _custom_imports_line(config)
        )

    model = runtime.build_detector(config, checkpoint)
    # Call the inner detector, since a tracker around it needs a video.
    owners = ((m, part) for m in model.modules() for part in m.children() if type(part) is site.cls)
    owner: tuple[torch.nn.Module, torch.nn.Module] | None = next(owners, None)
    if owner is None:
        raise InputError(f'the plugin was not reached: the model builds no {site.cls.__name__}')
    detector, configured = owner
    head, names = configured.postproc_profile.family(configured).worker(), []
    if site.key != 'rpn_head':
        names = runtime.class_names(runtime.declared_names(config, 'test'), model, head)
    if checkpoint is None and hasattr(detector, 'rpn_head'):
        detector.rpn_head.init_weights()  # Sparse R-CNN's learned proposals must be boxes
    image = torch.randn(1, 3, _IMAGE_SIZE, _IMAGE_SIZE, generator=torch.Generator().manual_seed(0))
    capture = Capture()
    with as_input_error('cannot predict'), capture_candidates([head], capture), torch.no_grad():
        runtime.predict_tensor(detector, image, names or ['object'])
    if not capture.images:
        user_classes = (
            *configured.postproc_profile.user_classes,
            *head.postproc_profile.user_classes,
        )
        overrides = [
            f'{base.__name__}.{name}'
            for base in dict.fromkeys(user_classes)
            for name in (PREDICT, 'predict_bbox', 'simple_test_bboxes', *HOOKS)
            if name in vars(base)
        ]
        cause = ' or '.join(overrides) or type(detector).__name__
        raise InputError(f'the plugin was not reached: {cause} skips it. Make it call super()')
    return site.cls.__name__, capture.images[0], names


def _custom_imports_line(config: runtime.Config) -> str:
    imports = list(dict.fromkeys([*imported_modules(config), PLUGIN]))
    return f'custom_imports = dict(imports={imports})'


def _conversion_advice(config: runtime.Config, sites: list[Site]) -> str:
    """The config lines that replace a stock config's final head and RPN by their twins."""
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
        where, lines = 'to a config that has this one as its _base_', [_custom_imports_line(config)]
        lines.append(f'model = dict({change})')
    name = sites[0].cls.__name__
    return f'{name} is a stock head. Add these lines {where}:\n\n' + '\n'.join(lines)


def _imports_plugin(imports: list[str]) -> bool:
    """Whether importing these modules in a fresh process imports the plugin."""
    if not imports or any(name.partition('.')[0] == PLUGIN for name in imports):
        return bool(imports)
    script = f'import sys; [*map(__import__, sys.argv[1:])]; sys.modules[{PLUGIN!r}]'
    process = subprocess.run([sys.executable, '-c', script, *imports], capture_output=True)
    return process.returncode == 0
