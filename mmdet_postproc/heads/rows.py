"""Outputs with a row for each query or RoI, as the maps of one level that selection reads."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.select import Field, Selected

#: In place of a score, for a row or a class that is not there. No ``score_thr`` lets it pass.
ABSENT = -1.0
#: Values of ``HeadTraits`` for stock heads that take their best pairs and suppress nothing.
TOP_K_ONLY: dict[str, Any] = dict(has_factor=False, cfg_defaults=(('score_thr', -1), ('nms', None)))


def as_field(rows: Tensor, window: slice = slice(None)) -> Field:
    """From (batch, rows, channels), without a copy."""
    return Field([rows.unsqueeze(2).permute(0, 3, 1, 2)], window)


class Indices(NamedTuple):
    """The priors of rows that have none: their own numbers."""

    strides: np.ndarray = np.zeros((1, 2), np.float32)

    def at(self, selected: Selected) -> Tensor:
        return torch.from_numpy(selected.prior_inds)
