"""The ONNX file's metadata, which lets a program use the graph without mmdet."""

from __future__ import annotations

import json
from typing import Any, Mapping, Sequence

import numpy as np
from torch import nn

from .. import __version__, runtime
from .compat import pipeline_of

#: Steps that leave a test image's pixels as they are.
_PIXEL_PRESERVING_STEPS = (
    *('LoadImageFromFile', 'LoadImageFromNDArray', 'PackDetInputs', 'RandomFlip'),
    *('ImageToTensor', 'DefaultFormatBundle', 'Collect'),
)


def build(
    config: runtime.Config, head: nn.Module, names: Sequence[str], size: Sequence[int] | None
) -> dict[str, str]:
    """The metadata entries, each a JSON string. docs/export.md lists the keys."""
    steps, settings = pipeline_of(config), runtime.plain(config)
    preprocessor = settings['model'].get('data_preprocessor') or {}
    params = _preprocessing([*_flattened(steps), dict(preprocessor, type='Preprocessor')], size)
    entries = dict(
        classes=list(names) or list(map(str, range(head.num_classes))),
        preprocessing=dict(params, pipeline=steps, data_preprocessor=preprocessor),
        test_cfg=head.test_cfg,
        postproc_defaults=head.postproc_profile.defaults,
        mmdet_postproc=__version__,
    )
    return {key: json.dumps(_jsonable(value)) for key, value in entries.items()}


def _jsonable(value: object) -> object:
    if isinstance(value, Mapping):
        return {str(key): _jsonable(part) for key, part in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(_jsonable, value))
    if isinstance(value, (np.ndarray, np.generic)):
        return value.tolist()
    return value if value is None or isinstance(value, (str, int, float)) else str(value)


def _flattened(steps: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Unwrap mmdet 2's ``MultiScaleFlipAug``, passing its scale to the inner steps."""
    flat: list[dict[str, Any]] = []
    for step in steps:
        scale = step.get('img_scale')
        scale = scale[0] if isinstance(scale, list) else scale
        is_wrapper = step['type'] == 'MultiScaleFlipAug'
        flat += [dict(inner, scale=scale) for inner in step['transforms']] if is_wrapper else [step]
    return flat


def _preprocessing(steps: Sequence[dict[str, Any]], size: Sequence[int] | None) -> dict[str, Any]:
    """The resize, normalisation and padding parameters, or {} if the steps do anything else."""
    params: dict[str, Any] = dict(
        rgb=False, mean=[0, 0, 0], std=[1, 1, 1], size=None, square=False, divisor=1
    )
    padding = None  # the padding value, updated by each later normalisation
    for step in steps:
        kind = str(step['type']).rpartition('.')[2]
        if kind == 'Resize' and np.shape(step.get('scale')) == (2,) and 'scale' not in params:
            keep_ratio = step.get('keep_ratio', runtime.NAME == 'mmdet2')
            params.update(scale=step['scale'], keep_ratio=keep_ratio)
        elif kind == 'Pad':
            fill = step.get('pad_val', 0)
            padding = np.resize(fill.get('img', 0) if isinstance(fill, Mapping) else fill, 3)
            sides = step.get('size')  # mmdet 2 gives the height first, and mmdet 3 the width
            params['size'] = sides and (sides if runtime.NAME == 'mmdet2' else sides[::-1])
            params.update(
                square=step.get('pad_to_square', False), divisor=step.get('size_divisor') or 1
            )
        elif kind in ('Normalize', 'Preprocessor'):
            swaps_channels = (
                step.get('to_rgb', kind == 'Normalize')
                or step.get('bgr_to_rgb')
                or step.get('rgb_to_bgr')
            )
            mean, std = step.get('mean') or [0, 0, 0], step.get('std') or [1, 1, 1]
            if swaps_channels:
                params['rgb'] = True
            if step.get('mean'):
                params.update(mean=mean, std=std)
            params['divisor'] = int(np.lcm(params['divisor'], step.get('pad_size_divisor', 1)))
            if padding is not None:
                padding = (padding[:: -1 if swaps_channels else 1] - mean) / std
            elif kind == 'Preprocessor':
                padding = np.resize(step.get('pad_value', 0), 3)
        elif kind not in _PIXEL_PRESERVING_STEPS:
            return {}
    if 'scale' not in params:
        return {}
    if size is not None:
        params.update(size=size, square=False, divisor=1)
        if not params['keep_ratio']:
            params['scale'] = size[::-1]
    return dict(params, padding=padding)
