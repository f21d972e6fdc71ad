"""Concatenating pyramid levels, so that the number of kernel launches does not grow with them.

A *run* is a group of consecutive levels that are concatenated.
"""

from __future__ import annotations

import itertools
from typing import Sequence

import torch
from torch import Tensor

from .outputs import Field, Outputs

#: The two largest levels are 94% of a feature pyramid, so concatenating the others copies little.
_NUM_SEPARATE_LEVELS = 2


def level_sizes(outputs: Outputs) -> list[int]:
    """The number of priors in each level."""
    return [m.shape[2] * m.shape[3] * outputs.anchors(i) for i, m in enumerate(outputs.cls.levels)]


def level_runs(outputs: Outputs) -> list[list[int]]:
    """The level indices, in order, grouped into runs."""
    sizes = level_sizes(outputs)
    largest = sorted(range(len(sizes)), key=lambda level: -sizes[level])[:_NUM_SEPARATE_LEVELS]
    runs = itertools.groupby(
        range(len(sizes)), lambda level: (level in largest and level + 1, outputs.anchors(level))
    )
    return [list(run) for _, run in runs]


def run_grid(field: Field, run: Sequence[int], anchors: int) -> Tensor:
    """As ``Field.grid``, for a run of levels."""
    if len(run) == 1:
        return field.grid(run[0], anchors)
    # CUDA joins contiguous tensors in one launch, and others one by one.
    maps = [field.levels[level].detach().flatten(2) for level in run]
    if all(m.is_contiguous() for m in maps):
        merged = torch.cat(maps, 2)
    else:
        merged = torch.cat([m.transpose(1, 2) for m in maps], 1).transpose(1, 2)
    return Field([merged[..., None]], field.window).grid(0, anchors)


def merge_grids(grids: Sequence[Tensor]) -> Tensor:
    """Several runs as one grid (batch, priors, 1, channels)."""
    if len(grids) == 1:
        return grids[0].flatten(1, 2)[:, :, None]
    sizes = [grid.shape[1] * grid.shape[2] for grid in grids]
    return _copy_into_one(grids, (len(grids[0]), sum(sizes), 1, grids[0].shape[3]), sizes, 1)


def flatten_grids(grids: Sequence[Tensor]) -> Tensor:
    """All values, run after run, as one float32 array."""
    if all(grid.is_contiguous() for grid in grids):
        return concat([grid.flatten() for grid in grids]).float()
    sizes = [grid.numel() for grid in grids]
    return _copy_into_one(grids, (sum(sizes),), sizes, 0)


def _copy_into_one(grids: Sequence[Tensor], shape: tuple, sizes: list[int], axis: int) -> Tensor:
    """Transpose, convert to float32 and concatenate the grids, with one copy for each."""
    merged = grids[0].new_empty(shape, dtype=torch.float32)
    for part, grid in zip(merged.split(sizes, axis), grids):
        part.view(grid.shape).copy_(grid)
    return merged


def concat(parts: Sequence[Tensor]) -> Tensor:
    """``torch.cat``, without its copy of a single part."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))
