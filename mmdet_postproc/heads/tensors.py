"""Between mmdet's tensors and the core's arrays."""

from __future__ import annotations

from typing import Any, Callable, Sequence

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


def image_size(shape: Any, scale_factor: Any = 1) -> np.ndarray | None:
    """``Candidates.image_size`` from one of a meta's shapes, for boxes divided by that factor."""
    if shape is None:
        return None
    return np.array([shape[1], shape[0]], np.float32) / np.resize(np.float32(scale_factor), 2)


def merged_views(
    views: Sequence[tuple[Tensor, Tensor, Tensor]], stages: Stages, shape: Any = None
) -> Detections:
    """From the boxes, scores and labels of each view of an image of this shape."""
    parts = [Candidates(to_host(b), to_host(s), to_host(c, torch.int64)) for b, s, c in views]
    pooled = pool(parts)._replace(image_size=image_size(shape))
    return pipeline.run(pooled, stages, True, [1.0] * len(views), views[0][0].device)
