"""The exact threshold and top-k, on the host, whichever scan ran."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..candidates import log_non_finite_once
from ..fuse import fuse
from ..kernels.rank import top_candidates
from ..options.settings import Fusion, Selection
from .selected import Selected

_FAILING = np.float32(np.nan)  # it passes no threshold


def passes(scores: Any, threshold: float, inclusive: bool) -> Any:
    return scores >= threshold if inclusive else scores > threshold


def trim(scanned: Selected, selection: Selection, fusion: Fusion) -> np.ndarray:
    """The rows that ``score_thr`` and ``nms_pre`` keep, by level and then by falling rank."""
    places, scores, factors, _ = scanned
    tested = ranked = scores
    if 'fused' in (selection.threshold_on, selection.topk_on):
        fused = fuse(scores, factors, fusion)
        tested = fused if selection.threshold_on == 'fused' else scores
        ranked = fused if selection.topk_on == 'fused' else scores
        if not np.isfinite(fused).all():
            log_non_finite_once()
            tested = np.where(np.isfinite(fused), tested, _FAILING)
    if selection.factor_thr is not None:
        tested = np.where(passes(factors, selection.factor_thr, True), tested, _FAILING)
    floor, scope = (float(selection.score_thr), selection.inclusive), selection.topk_scope
    return top_candidates(
        places, ranked, tested, *floor, selection.nms_pre, scope != 'image', scope == 'priors'
    )
