"""The exact threshold and top-k, on the host, whichever scan ran."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..candidates import log_non_finite_once
from ..fuse import fuse
from ..kernels.rank import top_candidates
from ..options.settings import Fusion, Selection
from .outputs import Survivors

# On the CPU torch rounds the last few values of a tensor differently from the rest. Padding to a
# multiple of this gives equal logits equal scores, and the same scores as a whole map gets.
_BLOCK = 64


def sigmoid(logits: Tensor) -> Tensor:
    if logits.device.type != 'cpu':
        return logits.sigmoid()
    size = logits.numel()
    padded = torch.constant_pad_nd(logits.reshape(-1), (0, -size % _BLOCK))
    return padded.sigmoid()[:size].view(logits.shape)


def passes(scores: Any, threshold: float, inclusive: bool) -> Any:
    return scores >= threshold if inclusive else scores > threshold


def activate(survivors: Survivors, activated: bool) -> np.ndarray:
    """The class scores and the factors, as two rows."""
    values = np.ascontiguousarray(survivors.values[:, :2].T)
    return values if activated else sigmoid(torch.from_numpy(values)).numpy()


def settle(
    places: np.ndarray,
    scores: np.ndarray,
    factors: np.ndarray | None,
    selection: Selection,
    fusion: Fusion,
) -> np.ndarray:
    """The rows that ``score_thr`` and ``nms_pre`` keep, by level and then by falling rank."""
    by_kind = {'cls': scores}
    if 'fused' in (selection.threshold_on, selection.topk_on):
        by_kind['fused'] = fuse(scores, factors, fusion)
    tested, ranked = by_kind[selection.threshold_on], by_kind[selection.topk_on]
    passing = passes(tested, selection.score_thr, selection.inclusive)
    if selection.factor_thr is not None:
        passing &= passes(factors, selection.factor_thr, True)
    if 'fused' in by_kind and not np.isfinite(by_kind['fused']).all():
        log_non_finite_once()
        passing &= np.isfinite(by_kind['fused'])
    scope = selection.topk_scope
    return top_candidates(
        places, ranked, passing, selection.nms_pre, scope != 'image', scope == 'priors'
    )
