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


def merged_views(views: Sequence[tuple[Tensor, Tensor, Tensor]], stages: Stages) -> Detections:
    """From the boxes, scores and labels of each view of an image."""
    parts = [Candidates(to_host(b), to_host(s), to_host(c, torch.int64)) for b, s, c in views]
    return pipeline.run(pool(parts), stages, True, [1.0] * len(views), views[0][0].device)
