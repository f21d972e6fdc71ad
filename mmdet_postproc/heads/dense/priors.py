"""The priors of the selected candidates only, by (level, index within the level).

mmdet's own generators are worked out by formula, so no grid is built or stored. Any other
generator is asked for its whole grid.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor

from ...core.kernels.decode import grid_priors
from ...core.select import Outputs, Selected, upload
from ...errors import InputError
from ...stack import MMDET2

if MMDET2:
    from mmdet.core.anchor import AnchorGenerator, MlvlPointGenerator
else:
    from mmdet.models.task_modules import AnchorGenerator, MlvlPointGenerator

_GRID_METHODS = ('grid_priors', 'single_level_grid_priors', '_meshgrid')


class Regular(NamedTuple):
    strides: np.ndarray
    origins: np.ndarray
    levels: np.ndarray

    def at(self, selected: Selected) -> Any:
        return torch.from_numpy(self.array_at(selected))

    def array_at(self, selected: Selected) -> np.ndarray:
        return grid_priors(selected.places, self.origins, self.levels)


class Listed(NamedTuple):
    strides: np.ndarray
    grids: Sequence[Any]

    def at(self, selected: Selected) -> Any:
        starts, first = np.cumsum([0, *map(len, self.grids)]), self.grids[0]
        every = torch.cat(list(self.grids)) if isinstance(first, Tensor) else first.cat(self.grids)
        rows = upload(starts[selected.levels] + selected.prior_inds, every.device)
        return every[rows].to('cpu', torch.float32)


def priors_for(generator: Any, outputs: Outputs, given: Sequence[Any] | None) -> Regular | Listed:
    """``given`` are the priors that a caller of the hook for one image brought."""
    kind: Any = type(generator)
    if given is None and _is_regular(kind) and not getattr(generator, 'use_box_type', 0):
        first_cells = getattr(generator, 'base_anchors', None)
        return _regular(
            generator.offset if first_cells is None else tuple(first_cells),
            tuple(generator.strides),
            tuple([level.shape for level in outputs.cls.levels]),
            outputs.cls_channels,
        )
    if given is None:
        sizes = [level.shape[-2:] for level in outputs.cls.levels]
        given = generator.grid_priors(sizes, dtype=torch.float32, device='cpu')
    counts = [m.shape[2:].numel() * outputs.anchors(i) for i, m in enumerate(outputs.cls.levels)]
    if counts != list(map(len, given)):
        raise InputError(f'the maps have {counts} priors, but there are {list(map(len, given))}')
    return Listed(np.array(getattr(generator, 'strides', ()), np.float32), given)


def points_and_strides(generator: Any, outputs: Outputs, selected: Selected) -> np.ndarray:
    """(n, 4): x, y and the two strides."""
    priors = priors_for(generator, outputs, None)
    return np.concatenate((priors.at(selected).numpy(), priors.strides[selected.levels]), 1)


@functools.lru_cache(maxsize=None)
def _is_regular(kind: type) -> bool:
    owners = [base for base in kind.__mro__ if not vars(base).keys().isdisjoint(_GRID_METHODS)]
    return owners in ([AnchorGenerator], [MlvlPointGenerator])


@functools.lru_cache(maxsize=64)
def _regular(first_cells: Any, strides: tuple, shapes: tuple, cls_channels: int) -> Regular:
    """``first_cells`` holds each level's anchors in its first cell, or the offset of points."""
    steps = np.array(strides, np.float32)
    if isinstance(first_cells, tuple):
        origins = [anchors.numpy() for anchors in first_cells]
    else:
        origins = list(steps[:, None] * first_cells)
    counts = [len(cell) for cell in origins]
    if [count * cls_channels for count in counts] != [shape[1] for shape in shapes]:
        raise InputError(
            f'class maps of the shapes {list(map(tuple, shapes))} do not fit {counts} priors a cell'
        )
    columns = (np.cumsum([0, *counts[:-1]]), counts, [shape[3] for shape in shapes], steps)
    levels = np.column_stack(columns).astype(np.float32)
    return Regular(steps, np.concatenate(origins, dtype=np.float32), levels)
