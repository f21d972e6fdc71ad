"""Running a config once, to see whether the plugin is reached."""

from __future__ import annotations

import subprocess
import sys
from typing import Any

import torch

from .. import runtime
from ..errors import InputError
from ..heads import REGISTRY, TWINS, PostProcMixin, context
from ..heads.guards import twin_name
from ..heads.lineage import HOOKS, users_classes
from ..runtime.calls import PLUGIN, imported_modules
from ..runtime.common import explained

_SIDE = 512  # the smallest image that every served detector takes


def inspect(config: Any, checkpoint: str | None) -> tuple[Any, context.Record, list[str]]:
    """Return the plugin's head, what it saw and its class names, or say what to change."""
    _check_config(config)
    detector = runtime.build_detector(config, checkpoint)
    head = next((m for m in detector.modules() if isinstance(m, PostProcMixin)), None)
    if head is None:
        raise InputError('the plugin was not reached: the model has no head with PostProcMixin')
    image = torch.randn(1, 3, _SIDE, _SIDE, generator=torch.Generator().manual_seed(0))
    with explained('cannot predict'), context.recording() as records, torch.no_grad():
        runtime.predict_tensor(detector, image)
    if not records:
        overrides = [
            f'{base.__name__}.{name}'
            for base in users_classes(type(head))
            for name in ('predict', 'simple_test', 'simple_test_bboxes', *HOOKS)
            if name in vars(base)
        ]
        culprit = ' or '.join(overrides) or type(detector).__name__
        raise InputError(f'the plugin was not reached: {culprit} skips it. Let it call super()')
    names = runtime.class_names(runtime.declared_names(config, 'test'), detector, head)
    return head, records[0], names


def _check_config(config: Any) -> None:
    model = config.get('model') or {}
    key = 'bbox_head' if 'bbox_head' in model else 'rpn_head'
    name = (model.get(key) or {}).get('type')
    if name is None:
        raise InputError('the plugin was not reached: the model has no bbox_head or rpn_head')
    cls = REGISTRY.get(name) if isinstance(name, str) else name
    imports = imported_modules(config)
    lines = [f'custom_imports = dict(imports={list(dict.fromkeys([*imports, PLUGIN]))})']
    if cls is not None and not issubclass(cls, PostProcMixin):
        lines.append(f'model = dict({key}=dict(type={twin_name(cls)!r}))')
        raise InputError(
            f'{cls.__name__} is a stock head. Add these lines to a config that has this one as '
            'its _base_:\n\n' + '\n'.join(lines)
        )
    # This process has imported the plugin, but tools/test.py will not unless the config says so.
    if isinstance(name, str) and name in TWINS and not _brings_plugin(imports):
        raise InputError(f'the config does not import the plugin. Add this line:\n\n{lines[0]}')


def _brings_plugin(imports: list[str]) -> bool:
    if not imports or any(name.partition('.')[0] == PLUGIN for name in imports):
        return bool(imports)
    script = f'import sys; [*map(__import__, sys.argv[1:])]; sys.modules[{PLUGIN!r}]'
    done = subprocess.run([sys.executable, '-c', script, *imports], capture_output=True)
    return done.returncode == 0
