"""The exact threshold and top-k, on the host, whichever scan ran."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch

from ..instances import log_non_finite_once
from ..kernels.rank import top_candidates
from ..options import Selection
from ..stages.fusion import Fusion
from .outputs import sigmoid
from .selected import Selected

_FAILING = np.float32(np.nan)  # it passes no threshold


def passes(scores: Any, threshold: float, inclusive: bool) -> Any:
    return scores >= threshold if inclusive else scores > threshold


@functools.lru_cache(maxsize=256)
def least_passing(floor: float, inclusive: bool, activated: bool) -> float:
    """The least float32 logit that passes ``floor``; or if ``activated``, the least score."""
    if floor < 0:
        return -np.inf
    if activated:
        return floor if inclusive else float(np.nextafter(np.float32(floor), np.float32(np.inf)))
    if not passes(1, np.float32(floor), inclusive):
        return np.inf
    fails, reaches = -200.0, 200.0
    while (middle := float(np.float32((fails + reaches) / 2))) not in (fails, reaches):
        if passes(sigmoid(torch.from_numpy(np.array([middle], np.float32))), floor, inclusive):
            reaches = middle
        else:
            fails = middle
    return reaches


def trim(scanned: Selected, selection: Selection, fusion: Fusion) -> np.ndarray:
    """The rows that ``score_thr`` and ``nms_pre`` keep, by level and then by falling rank."""
    places, scores, factors, _ = scanned
    tested = ranked = scores
    if 'fused' in (selection.threshold_on, selection.topk_on):
        fused = fusion.fuse(scores, factors)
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
