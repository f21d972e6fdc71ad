"""The priors and box predictions of the selected candidates only."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ...core.select import Outputs
from ...core.tensor_ops.control import untraced
from ...core.tensor_ops.rows import divide
from ..calls import Call
from ..dense.priors import ExplicitPriors, RegularPriors
from ..family import Family
from ..rows import Indices
from .select import Level


class LevelPriors(Protocol):
    """The priors of one level, in a traceable form."""

    def split(self, rows: Tensor, preds: Tensor) -> tuple[Tensor, Tensor]:
        """Return the priors at the indices ``rows``, and their box predictions."""


class _GridPriors(NamedTuple):
    first_cell: Tensor  # (anchors, 2 or 4)
    step: Tensor
    columns: Tensor

    def split(self, rows: Tensor, preds: Tensor) -> tuple[Tensor, Tensor]:
        with untraced():
            anchors, width = self.first_cell.shape
        cell, anchor = divide(rows, anchors)
        y, x = divide(cell, self.columns)
        shift = torch.stack((x, y) * (width // 2), 1).float() * self.step
        return self.first_cell.index_select(0, anchor) + shift, preds


class _ListedPriors(NamedTuple):
    priors: Tensor

    def split(self, rows: Tensor, preds: Tensor) -> tuple[Tensor, Tensor]:
        return self.priors.index_select(0, rows), preds


class _QueryPriors:
    def split(self, rows: Tensor, preds: Tensor) -> tuple[Tensor, Tensor]:
        return rows, preds


class _RoIsInPreds:
    def split(self, rows: Tensor, preds: Tensor) -> tuple[Tensor, Tensor]:
        return preds[:, :4], preds[:, 4:]


def priors_of(family: Family, call: Call, outputs: Outputs) -> tuple[list[LevelPriors], Tensor]:
    """Return the priors of each level, and the (levels, 2) strides."""
    with untraced():
        priors = family.priors(call, outputs)[0]
        strides = torch.tensor(priors.strides)
    if isinstance(priors, ExplicitPriors):  # repeat the call, so that the generator is traced
        traced = family.priors(call, outputs)[0]
        assert isinstance(traced, ExplicitPriors)
        grids = traced.grids
        return [
            _ListedPriors(getattr(grid, 'tensor', grid).float().cpu()) for grid in grids
        ], strides
    if not isinstance(priors, RegularPriors):
        return [_QueryPriors() if isinstance(priors, Indices) else _RoIsInPreds()], strides
    levels: list[LevelPriors] = []
    for (first, anchors, *_), step, cls in zip(priors.levels, priors.strides, outputs.cls.levels):
        origins = priors.origins[int(first) : int(first + anchors)]
        steps = torch.tensor([*step] * (origins.shape[1] // 2))
        levels.append(_GridPriors(torch.tensor(origins), steps, torch._shape_as_tensor(cls)[3]))
    return levels, strides


def gather_picks(
    level: Level, index: int, priors: LevelPriors, image: Tensor, rows: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the priors, preds and levels of ``Picks`` for ``rows`` of the level ``index``."""
    preds = level.preds.rows(image, rows)
    if level.by_label is not None:
        pairs = (image * level.cls.cells + rows) * level.cls.channels + labels
        preds = torch.cat((preds, level.by_label.index_select(0, pairs)), 1)
    return (*priors.split(rows, preds), torch.full_like(rows, index))
