"""Steps on flat arrays in segments, each in a fixed number of launches and with no hidden wait."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
import torch
from torch import Tensor

from .joined import chained

_TYPES = {torch.int64: np.int64, torch.int32: np.int32, torch.float32: np.float32}


def first_places(running: Tensor, count: int, out_int32: bool = False) -> Tensor:
    """Where a running total first exceeds 0, 1, ... ``count - 1``; or its last place, if never.

    This is ``nonzero`` without its wait.
    """
    steps = torch.arange(count, dtype=torch.int32, device=running.device)
    if len(running) == 1:
        return torch.zeros_like(steps, dtype=torch.int32 if out_int32 else torch.int64)
    return torch.searchsorted(running[:-1], steps, right=True, out_int32=out_int32)


def ranking(ranks: Tensor, segments: Tensor) -> tuple[Tensor, Tensor]:
    """The places by segment and falling rank, the earlier of equals first; and their segments."""
    order = ranks.sort(stable=True, dim=0, descending=True).indices
    segments, by_segment = segments[order].sort(stable=True, dim=0)
    return order[by_segment], segments


def first_of_each(values: Tensor, counts: np.ndarray, wanted: np.ndarray) -> Tensor:
    starts = counts.cumsum() - counts
    ranges = zip(starts.tolist(), (starts + wanted).tolist())
    return chained([values[start:stop] for start, stop in ranges if stop > start])


def download(tensors: Sequence[Tensor | None]) -> list[Any]:
    """Tensors of 32 or 64 bits as arrays, in one copy."""
    words = [tensor.flatten().view(torch.int32) for tensor in tensors if tensor is not None]
    parts = iter(np.split(torch.cat(words).cpu().numpy(), np.cumsum([*map(len, words)])))
    return [
        None if tensor is None else next(parts).view(_TYPES[tensor.dtype]).reshape(tensor.shape)
        for tensor in tensors
    ]


def divided(numbers: Tensor, divisor: int) -> tuple[Tensor, Tensor]:
    return torch.div(numbers, divisor, rounding_mode='trunc'), numbers % divisor
