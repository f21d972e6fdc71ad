"""Rescoring by consensus: a box on which many priors agree is likelier to be right, and tight."""

from __future__ import annotations

import numpy as np

from .jit import kernel
from .overlap import IOU, ZERO, area_needed, overlap
from .tree import box_in, build, search, wake

# Agreement rises from 0 here to 1 for a copy. It is the share of COCO's IoU levels at which one box
# would count as found if the other were the truth.
MIN_IOU = 0.5
#: The summed support that counts as one half. Saturating keeps the scores below 1.
HALF_SUPPORT = 4.0


@kernel
def support(
    boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray, budget: np.ndarray
) -> np.ndarray:
    """For each box, how strongly those of its class agree with it, from 0 to 1. Scores are >= 0."""
    count = len(scores)
    tree = build(boxes, labels, budget, count)
    own, sums = np.empty(count, np.float64), np.empty(count, np.float64)  # by position
    for position in range(count):  # only earlier boxes are awake, so each pair is met once
        box, score = box_in(tree.corners, tree.base + position), scores[tree.order[position]]
        own[position] = total = np.float64(score)
        start, stop = search(tree, position, box, ZERO, area_needed(box, MIN_IOU, IOU, ZERO))
        for i in range(start, stop):
            other = tree.found[i]
            iou = overlap(box, box_in(tree.corners, tree.base + other), IOU, ZERO)
            agreement = max(iou - MIN_IOU, 0.0) / (1 - MIN_IOU)
            total += agreement * own[other]
            sums[other] += agreement * score
        sums[position] = total
        wake(tree, position)
    result = np.empty(count, np.float32)
    for position in range(count):
        result[tree.order[position]] = sums[position] / (sums[position] + HALF_SUPPORT)
    return result
