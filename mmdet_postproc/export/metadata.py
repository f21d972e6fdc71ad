"""What the file says about itself, so that a program without mmdet can use it."""

from __future__ import annotations

import json
from typing import Any, Mapping, Sequence

import numpy as np

from .. import __version__, runtime
from .compat import pipeline_of

#: Steps that leave a test image's pixels as they are.
_NEUTRAL = (
    *('LoadImageFromFile', 'LoadImageFromNDArray', 'PackDetInputs', 'RandomFlip'),
    *('ImageToTensor', 'DefaultFormatBundle', 'Collect'),
)


def of(config: Any, head: Any, names: Sequence[str], size: Sequence[int] | None) -> dict[str, str]:
    """Each value is JSON."""
    steps, settings = pipeline_of(config), runtime.plain(config)
    preprocessor = settings['model'].get('data_preprocessor') or {}
    recipe = _recipe([*_flattened(steps), dict(preprocessor, type='Preprocessor')], size)
    entries = dict(
        classes=list(names) or list(map(str, range(head.num_classes))),
        preprocessing=dict(recipe, pipeline=steps, data_preprocessor=preprocessor),
        test_cfg=head.test_cfg,
        postproc_defaults=head.postproc_profile.defaults,
        mmdet_postproc=__version__,
    )
    return {key: json.dumps(_plain(value)) for key, value in entries.items()}


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(part) for key, part in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(_plain, value))
    if isinstance(value, (np.ndarray, np.generic)):
        return value.tolist()
    return value if value is None or isinstance(value, (str, int, float)) else str(value)


def _flattened(steps: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """mmdet 2 wraps the steps in one that holds the scale."""
    flat: list[dict[str, Any]] = []
    for step in steps:
        scale = step.get('img_scale')
        scale = scale[0] if isinstance(scale, list) else scale
        wraps = step['type'] == 'MultiScaleFlipAug'
        flat += [dict(inner, scale=scale) for inner in step['transforms']] if wraps else [step]
    return flat


def _recipe(steps: Sequence[dict[str, Any]], size: Sequence[int] | None) -> dict[str, Any]:
    """Resize, normalise and pad, in plain numbers. It is empty if the steps do anything else."""
    recipe: dict[str, Any] = dict(
        rgb=False, mean=[0, 0, 0], std=[1, 1, 1], size=None, square=False, divisor=1
    )
    padding = None  # the pixel that the first padding step fills in, as it is by now
    for step in steps:
        kind = str(step['type']).rpartition('.')[2]
        if kind == 'Resize' and np.shape(step.get('scale')) == (2,) and 'scale' not in recipe:
            keep_ratio = step.get('keep_ratio', runtime.NAME == 'mmdet2')
            recipe.update(scale=step['scale'], keep_ratio=keep_ratio)
        elif kind == 'Pad':
            fill = step.get('pad_val', 0)
            padding = np.resize(fill.get('img', 0) if isinstance(fill, Mapping) else fill, 3)
            sides = step.get('size')  # mmdet 2 gives the height first, and mmdet 3 the width
            recipe['size'] = sides and (sides if runtime.NAME == 'mmdet2' else sides[::-1])
            recipe.update(
                square=step.get('pad_to_square', False), divisor=step.get('size_divisor') or 1
            )
        elif kind in ('Normalize', 'Preprocessor'):
            swaps = (
                step.get('to_rgb', kind == 'Normalize')
                or step.get('bgr_to_rgb')
                or step.get('rgb_to_bgr')
            )
            mean, std = (step.get(key) or [value] * 3 for key, value in dict(mean=0, std=1).items())
            recipe.update(dict(rgb=True) if swaps else {})
            recipe.update(dict(mean=mean, std=std) if step.get('mean') else {})
            recipe['divisor'] = int(np.lcm(recipe['divisor'], step.get('pad_size_divisor', 1)))
            if padding is not None:
                padding = (padding[:: -1 if swaps else 1] - mean) / std
            elif kind == 'Preprocessor':
                padding = np.resize(step.get('pad_value', 0), 3)
        elif kind not in _NEUTRAL:
            return {}
    if 'scale' not in recipe:
        return {}
    if size is not None:
        recipe.update(size=size, square=False, divisor=1)
        recipe.update({} if recipe['keep_ratio'] else dict(scale=size[::-1]))
    return dict(recipe, padding=padding)
