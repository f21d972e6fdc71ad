"""The priors of the selected candidates only."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
import torch
from torch import Tensor

from ..core.kernels.grid import grid_priors
from ..core.select import Outputs
from ..core.select.outputs import upload
from .catalog import is_stock

# Generators whose priors are those of the first cell, shifted by the stride.
_ANCHORS = 'AnchorGenerator'
_POINTS = 'MlvlPointGenerator'
_GRID_METHODS = ('grid_priors', 'single_level_grid_priors', '_meshgrid')


class Priors:
    """Looks up priors by (level, index within the level), as float32 on the CPU.

    mmdet's own generators are worked out by formula, so no grid is built or cached. Any other
    generator is asked for its whole grid.
    """

    def __init__(self, generator: Any, outputs: Outputs, given: Sequence[Any] | None) -> None:
        self.strides = np.array(getattr(generator, 'strides', ()), np.float32)
        maps = outputs.cls.levels
        origins = _first_cells(generator) if given is None else None
        if origins is None:
            if given is None:
                sizes = [level.shape[-2:] for level in maps]
                given = generator.grid_priors(sizes, dtype=torch.float32, device='cpu')
            self.grids: Sequence[Any] | None = given
            return
        counts = [len(cell) for cell in origins]
        if counts != [outputs.anchors(level) for level in range(len(maps))]:
            raise ValueError(
                f'the class maps do not fit the {counts} priors in a cell of each level'
            )
        self.grids, self.origins = None, np.concatenate(origins, dtype=np.float32)
        rows, first = [], 0
        for level, count, stride in zip(maps, counts, generator.strides):
            rows.append((first, count, level.shape[3], *stride))
            first += count
        self.levels = np.array(rows, np.float32)

    def at(self, places: np.ndarray) -> Any:
        if self.grids is None:
            return torch.from_numpy(grid_priors(places, self.origins, self.levels))
        starts = np.cumsum([0, *map(len, self.grids)])
        first = self.grids[0]
        every = torch.cat(list(self.grids)) if isinstance(first, Tensor) else first.cat(self.grids)
        rows = upload(starts[places[:, 0]] + places[:, 1], every.device)
        return every[rows].to('cpu', torch.float32)


def _first_cells(generator: Any) -> list[np.ndarray] | None:
    owner = next(base for base in type(generator).__mro__ if _defines_grid(base) or base is object)
    if not is_stock(owner) or getattr(generator, 'use_box_type', False):
        return None
    if owner.__name__ == _ANCHORS:
        return [anchors.numpy() for anchors in generator.base_anchors]
    if owner.__name__ == _POINTS:
        return list(np.array(generator.strides)[:, None] * generator.offset)
    return None


def _defines_grid(cls: type) -> bool:
    return not vars(cls).keys().isdisjoint(_GRID_METHODS)
