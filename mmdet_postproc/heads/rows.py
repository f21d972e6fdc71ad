"""Present per-query or per-RoI outputs as the single-level maps that selection reads."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.select import Field, Selected

#: The score of a padding row or a missing class. It fails every ``score_thr``.
ABSENT = -1.0
#: ``HeadTraits`` values for stock heads that take the top k (query, class) pairs without NMS.
TOP_K_ONLY: dict[str, Any] = dict(has_factor=False, cfg_defaults=(('score_thr', -1), ('nms', None)))


def as_field(rows: Tensor, window: slice = slice(None)) -> Field:
    """View a (batch, rows, channels) tensor as a ``Field``, without copying."""
    return Field([rows.unsqueeze(2).permute(0, 3, 1, 2)], window)


class Indices(NamedTuple):
    """Row indices as priors, for queries, which have no location."""

    strides: np.ndarray = np.zeros((1, 2), np.float32)

    def at(self, selected: Selected) -> Tensor:
        return torch.from_numpy(selected.prior_inds)
