"""The exact threshold and top-k, applied on the host after either scan."""

from __future__ import annotations

import functools
from typing import TypeVar

import numpy as np
import torch

from ..instances import log_non_finite_once
from ..kernels.rank import top_candidates
from ..options import Selection
from ..stages.fusion import Fusion
from .outputs import sigmoid
from .selected import Selected

Scores = TypeVar('Scores', np.ndarray, torch.Tensor)

_FAILING = np.float32(np.nan)  # it passes no threshold


def passes(scores: Scores, threshold: float, inclusive: bool) -> Scores:
    """A mask of the scores above the threshold, or also equal to it if ``inclusive``."""
    return scores >= threshold if inclusive else scores > threshold


@functools.lru_cache(maxsize=256)
def min_passing_value(threshold: float, inclusive: bool, activated: bool) -> float:
    """The smallest float32 logit, or score if ``activated``, that passes a score threshold."""
    if threshold < 0:
        return -np.inf
    if activated:
        return (
            threshold
            if inclusive
            else float(np.nextafter(np.float32(threshold), np.float32(np.inf)))
        )
    if not passes(np.float32(1), np.float32(threshold), inclusive):
        return np.inf
    low, high = -200.0, 200.0
    while (middle := float(np.float32((low + high) / 2))) not in (low, high):
        if passes(sigmoid(torch.from_numpy(np.array([middle], np.float32))), threshold, inclusive):
            high = middle
        else:
            low = middle
    return high


def trim(scanned: Selected, selection: Selection, fusion: Fusion) -> np.ndarray:
    """Apply ``score_thr`` and ``nms_pre`` exactly.

    Args:
        scanned: One image's result of ``Scanner.scan``.
        selection: The thresholds and the top-k.
        fusion: Defines the fused score.

    Returns:
        (m,) int64 rows of ``scanned``, by level and then by descending ranked score. With
        ``topk_scope='image'`` they are by score alone.
    """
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
    threshold, inclusive = float(selection.score_thr), selection.inclusive
    per_level, count_priors = selection.topk_scope != 'image', selection.topk_scope == 'priors'
    return top_candidates(
        places, ranked, tested, threshold, inclusive, selection.nms_pre, per_level, count_priors
    )
