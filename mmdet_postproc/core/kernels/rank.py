"""The exact threshold and top-k on the candidates of a scan."""

from __future__ import annotations

import numpy as np

from .jit import helper, kernel
from .sorting import score_rank, sort_by


@helper
def _sort_tie(
    tied: np.ndarray, places: np.ndarray, priors: int, classes: int, keys: np.ndarray
) -> None:
    """Sort tied candidates by level, prior and label, overwriting their keys."""
    for index in tied:
        keys[index] = (places[index, 0] * priors + places[index, 1]) * classes + places[index, 2]
    if len(tied) > 32:
        sort_by(keys, tied)
        return
    for i in range(1, len(tied)):
        while i and keys[tied[i]] < keys[tied[i - 1]]:
            tied[i], tied[i - 1] = tied[i - 1], tied[i]
            i -= 1


@kernel
def top_candidates(
    places: np.ndarray,
    scores: np.ndarray,
    tested: np.ndarray,
    threshold: float,
    inclusive: bool,
    limit: int,
    per_level: bool,
    count_priors: bool,
) -> np.ndarray:
    """Indices of the top ``limit`` candidates whose ``tested`` value passes the threshold.

    They are sorted by level and then by descending score. ``places`` holds level, prior and label,
    which break ties in that order. Without ``per_level`` one limit and one order cover all levels.
    With ``count_priors`` the limit counts priors instead of candidates.
    """
    count, levels, priors, classes = 0, 1, 1, 1
    order, keys = np.empty(len(places), np.int64), np.empty(len(places), np.int64)
    thr = np.float32(threshold)
    low = high = score_rank(scores[0]) if len(places) else 0
    for i in range(len(places)):
        levels = max(levels, places[i, 0] + 1)
        priors, classes = max(priors, places[i, 1] + 1), max(classes, places[i, 2] + 1)
        low, high = min(low, score_rank(scores[i])), max(high, score_rank(scores[i]))
        order[np.uint64(count)] = i
        count += (tested[i] > thr) | (inclusive & (tested[i] == thr))
    for i in range(len(places)):
        keys[i] = per_level * places[i, 0] * (high - low + 1) - score_rank(scores[i])
    order = sort_by(keys, order[:count])

    first = 0
    while first < count:
        end, key = first + 1, keys[np.uint64(order[np.uint64(first)])]
        while end < count and keys[np.uint64(order[np.uint64(end)])] == key:
            end += 1
        if end - first > 1:
            _sort_tie(order[first:end], places, priors, classes, keys)
        first = end
    if count <= limit:
        return order

    taken = np.zeros(levels, np.int64)
    is_selected = np.zeros(levels * priors if count_priors else 0, np.uint8)
    count = 0
    for index in order:
        prior = places[index, 0] * priors + places[index, 1]
        if not (count_priors and is_selected[prior]):
            pool = per_level * places[index, 0]
            if taken[pool] == limit:
                continue
            taken[pool] += 1
            if count_priors:
                is_selected[prior] = True
        order[count] = index
        count += 1
    return order[:count]
