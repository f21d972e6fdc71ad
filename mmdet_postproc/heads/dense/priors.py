"""Compute the priors of the selected candidates only, from (level, index within the level).

For mmdet's stock generators they follow from a formula, so no grid is built. Any other generator is
called for its whole grid.
"""

from __future__ import annotations

import functools
from typing import NamedTuple, Sequence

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


class RegularPriors(NamedTuple):
    """Priors computed on demand. See ``grid_priors`` for ``origins`` and ``levels``."""

    strides: np.ndarray
    origins: np.ndarray
    levels: np.ndarray

    def at(self, selected: Selected) -> Tensor:
        return torch.from_numpy(self.array_at(selected))

    def array_at(self, selected: Selected) -> np.ndarray:
        return grid_priors(selected.places, self.origins, self.levels)


class ExplicitPriors(NamedTuple):
    """Priors looked up in an explicit grid for each level."""

    strides: np.ndarray
    grids: Sequence[Tensor]

    def at(self, selected: Selected) -> Tensor:
        starts, first = np.cumsum([0, *map(len, self.grids)]), self.grids[0]
        all_priors = (
            torch.cat(list(self.grids)) if isinstance(first, Tensor) else first.cat(self.grids)
        )
        rows = upload(starts[selected.levels] + selected.prior_inds, all_priors.device)
        return all_priors[rows].to('cpu', torch.float32)


def priors_for(
    generator: AnchorGenerator | MlvlPointGenerator,
    outputs: Outputs,
    grids: Sequence[Tensor] | None,
) -> RegularPriors | ExplicitPriors:
    """Return a generator's priors, or wrap the ``grids`` passed to the single-image hook."""
    generator_class: type = type(generator)
    if grids is None and _is_regular(generator_class) and not getattr(generator, 'use_box_type', 0):
        base_anchors = getattr(generator, 'base_anchors', None)
        return _regular(
            generator.offset if base_anchors is None else tuple(base_anchors),
            tuple(generator.strides),
            tuple([level.shape for level in outputs.cls.levels]),
            outputs.cls_channels,
        )
    if grids is None:
        sizes = [level.shape[-2:] for level in outputs.cls.levels]
        grids = generator.grid_priors(sizes, dtype=torch.float32, device='cpu')
    counts = [m.shape[2:].numel() * outputs.anchors(i) for i, m in enumerate(outputs.cls.levels)]
    if counts != list(map(len, grids)):
        raise InputError(f'the maps need {counts} priors per level, not {list(map(len, grids))}')
    return ExplicitPriors(np.array(getattr(generator, 'strides', ()), np.float32), grids)


def points_and_strides(
    generator: AnchorGenerator | MlvlPointGenerator, outputs: Outputs, selected: Selected
) -> np.ndarray:
    """(n, 4): x, y and the two strides."""
    priors = priors_for(generator, outputs, None)
    return np.concatenate((priors.at(selected).numpy(), priors.strides[selected.levels]), 1)


@functools.lru_cache(maxsize=None)
def _is_regular(generator_class: type) -> bool:
    owners = [
        base for base in generator_class.__mro__ if not vars(base).keys().isdisjoint(_GRID_METHODS)
    ]
    return owners in ([AnchorGenerator], [MlvlPointGenerator])


@functools.lru_cache(maxsize=64)
def _regular(
    base_anchors: tuple[Tensor, ...] | float, strides: tuple, shapes: tuple, cls_channels: int
) -> RegularPriors:
    """``base_anchors`` holds each level's base anchors, or the offset of a point generator."""
    steps = np.array(strides, np.float32)
    if isinstance(base_anchors, tuple):
        origins = [anchors.numpy() for anchors in base_anchors]
    else:
        origins = list(steps[:, None] * base_anchors)
    counts = [len(cell) for cell in origins]
    if [count * cls_channels for count in counts] != [shape[1] for shape in shapes]:
        raise InputError(
            f'class maps of shapes {list(map(tuple, shapes))} do not fit {counts} priors per cell'
        )
    columns = (np.cumsum([0, *counts[:-1]]), counts, [shape[3] for shape in shapes], steps)
    levels = np.column_stack(columns).astype(np.float32)
    return RegularPriors(steps, np.concatenate(origins, dtype=np.float32), levels)
