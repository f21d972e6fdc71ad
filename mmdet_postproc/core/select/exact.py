"""The exact threshold and top-k, on the host, whichever scan ran."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..candidates import log_non_finite_once
from ..fuse import fuse
from ..kernels.rank import top_candidates
from ..options.settings import Fusion, Selection
from .selected import Selected


def passes(scores: Any, threshold: float, inclusive: bool) -> Any:
    return scores >= threshold if inclusive else scores > threshold


def trim(scanned: Selected, selection: Selection, fusion: Fusion) -> np.ndarray:
    """The rows that ``score_thr`` and ``nms_pre`` keep, by level and then by falling rank."""
    places, scores, factors, _ = scanned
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
