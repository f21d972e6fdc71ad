"""Operations on segmented flat tensors, with few kernel launches and no implicit host sync."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
import torch
from torch import Tensor

from .joined import concat

_TYPES = {torch.int64: np.int64, torch.int32: np.int32, torch.float32: np.float32}


def nonzero_from_cumsum(cumulative: Tensor, count: int, out_int32: bool = False) -> Tensor:
    """The indices at which a cumulative sum first exceeds 0, 1, ... ``count - 1``.

    Where it never does, the last index is used. This is ``nonzero`` without its host sync.
    """
    steps = torch.arange(count, dtype=torch.int32, device=cumulative.device)
    if len(cumulative) == 1:
        return torch.zeros_like(steps, dtype=torch.int32 if out_int32 else torch.int64)
    return torch.searchsorted(cumulative[:-1], steps, right=True, out_int32=out_int32)


def segmented_argsort(ranks: Tensor, segments: Tensor) -> tuple[Tensor, Tensor]:
    """Indices sorted by segment and then stably by descending rank, and their segments."""
    order = ranks.sort(stable=True, dim=0, descending=True).indices
    segments, by_segment = segments[order].sort(stable=True, dim=0)
    return order[by_segment], segments


def segment_heads(values: Tensor, counts: np.ndarray, limits: np.ndarray) -> Tensor:
    """The first ``limits[i]`` values of each segment ``i``, which has ``counts[i]`` values."""
    starts = counts.cumsum() - counts
    ranges = zip(starts.tolist(), (starts + limits).tolist())
    return concat([values[start:stop] for start, stop in ranges if stop > start])


def download(tensors: Sequence[Tensor | None]) -> list[Any]:
    """Copy 32-bit and 64-bit tensors to the host as arrays, in one transfer. None stays None."""
    words = [tensor.flatten().view(torch.int32) for tensor in tensors if tensor is not None]
    parts = iter(np.split(torch.cat(words).cpu().numpy(), np.cumsum([*map(len, words)])))
    return [
        None if tensor is None else next(parts).view(_TYPES[tensor.dtype]).reshape(tensor.shape)
        for tensor in tensors
    ]


def tensor_divmod(numbers: Tensor, divisor: int) -> tuple[Tensor, Tensor]:
    """``divmod`` for non-negative tensors."""
    return torch.div(numbers, divisor, rounding_mode='trunc'), numbers % divisor
