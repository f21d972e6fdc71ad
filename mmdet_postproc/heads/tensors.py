"""Between mmdet's tensors and the core's arrays."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ..core import pipeline
from ..core.candidates import Candidates, Detections, pool
from ..core.options import Stages
from ..core.select import CPU


def to_host(tensor: Tensor, dtype: torch.dtype = torch.float32) -> np.ndarray:
    if tensor.requires_grad or tensor.dtype != dtype or tensor.device != CPU:
        tensor = tensor.detach().to('cpu', dtype)
    return np.ascontiguousarray(tensor.numpy())


def each_tensor(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Apply a function throughout nested lists and tuples."""
    if isinstance(value, (list, tuple)):
        return [each_tensor(function, part) for part in value]
    return function(value) if isinstance(value, Tensor) else value


def image_size(meta: Mapping[str, Any], rescaled: bool) -> np.ndarray | None:
    """The image's width and height without padding, in its original pixels or in the input's.

    mmdet 3's ``Pad`` counts its padding into ``img_shape``, so that serves only where the meta has
    no ``ori_shape``, as in the calls to mmdet 2's box heads.
    """
    original, resized, factor = map(meta.get, ('ori_shape', 'img_shape', 'scale_factor'))
    scale = np.resize(np.float32(1 if factor is None else factor), 2)
    if original is not None and (rescaled or factor is not None):
        size = np.array([original[1], original[0]], np.float32)
        return size if rescaled else size * scale
    if resized is None:
        return None
    size = np.array([resized[1], resized[0]], np.float32)
    return size / scale if rescaled else size


def merged_views(
    views: Sequence[tuple[Tensor, Tensor, Tensor]], stages: Stages, shape: Any = None
) -> Detections:
    """From the boxes, scores and labels of each view of an image of this shape."""
    parts = [Candidates(to_host(b), to_host(s), to_host(c, torch.int64)) for b, s, c in views]
    pooled = pool(parts)._replace(image_size=image_size(dict(ori_shape=shape), rescaled=True))
    return pipeline.run(pooled, stages, True, [1.0] * len(views), views[0][0].device)
