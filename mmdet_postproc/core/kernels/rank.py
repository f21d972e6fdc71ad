"""The exact top-k of a scan's survivors."""

from __future__ import annotations

import numpy as np

from .jit import kernel
from .sorting import sort_by, sort_by_score


@kernel
def top_candidates(
    places: np.ndarray,
    scores: np.ndarray,
    passing: np.ndarray,
    limit: int,
    per_level: bool,
    count_priors: bool,
) -> np.ndarray:
    """Indices of the best ``limit`` of the ``passing``, by level and then by falling score.

    ``places`` holds level, prior and label, which break ties in that order. Without
    ``per_level`` all levels share the limit. With ``count_priors`` it counts priors.
    """
    levels = priors = classes = 1
    for i in range(len(places)):
        levels = max(levels, places[i, 0] + 1)
        priors, classes = max(priors, places[i, 1] + 1), max(classes, places[i, 2] + 1)
    order, count = np.empty(len(places), np.int64), 0
    slots, pools = np.empty(len(places), np.int64), np.empty(len(places), np.int64)
    for i in range(len(places)):
        slots[i] = (places[i, 0] * priors + places[i, 1]) * classes + places[i, 2]
        pools[i] = places[i, 0] if per_level else 0
        order[count] = i
        count += passing[i]
    order = sort_by(pools, sort_by_score(scores, sort_by(slots, order[:count])))

    taken = np.zeros(levels, np.int64)
    is_in = np.zeros(levels * priors if count_priors else 0, np.uint8)
    count = 0
    for index in order:
        prior = places[index, 0] * priors + places[index, 1]
        if not (count_priors and is_in[prior]):
            if taken[pools[index]] == limit:
                continue
            taken[pools[index]] += 1
            if count_priors:
                is_in[prior] = True
        order[count] = index
        count += 1
    return order[:count]
