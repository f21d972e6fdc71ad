"""Conversions between mmdet's tensors and the core's arrays."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor

from ..core.geometry import Geometry
from ..core.instances import Instances
from ..core.select import CPU


def to_host(tensor: Tensor, dtype: torch.dtype = torch.float32) -> np.ndarray:
    """Return a contiguous NumPy array, copying only if necessary."""
    if tensor.requires_grad or tensor.dtype != dtype or tensor.device != CPU:
        tensor = tensor.detach().to('cpu', dtype)
    return np.ascontiguousarray(tensor.numpy())


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Apply a function to every tensor in nested lists and tuples."""
    if isinstance(value, (list, tuple)):
        return [map_tensors(function, part) for part in value]
    return function(value) if isinstance(value, Tensor) else value


def to_instances(boxes: Tensor, scores: Tensor, labels: Tensor, geometry: Geometry) -> Instances:
    """Convert detections on any device to ``Instances``."""
    return Instances(
        to_host(boxes), to_host(scores), to_host(labels, torch.int64), geometry=geometry
    )
