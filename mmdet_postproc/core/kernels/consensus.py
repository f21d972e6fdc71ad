"""Consensus rescoring: a box on which many priors agree is more likely correct and accurate."""

from __future__ import annotations

import numpy as np

from .jit import kernel
from .overlap import IOU, ZERO, min_intersection, overlap
from .tree import activate, box_in, build, search

# Agreement grows from 0 at this IoU to 1 for identical boxes. It is the fraction of COCO's IoU
# thresholds at which one box would match the other as ground truth.
MIN_IOU = 0.5
#: The sum S at which the support S / (S + HALF_SUPPORT) is 0.5. This keeps scores below 1.
HALF_SUPPORT = 4.0


@kernel
def support(
    boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray, budget: np.ndarray
) -> np.ndarray:
    """For each box, how strongly those of its class agree with it, from 0 to 1. Scores are >= 0."""
    count = len(scores)
    tree = build(boxes, labels, budget, count)
    sorted_scores, sums = np.empty(count, np.float64), np.empty(count, np.float64)  # by position
    for position in range(count):  # only earlier boxes are active, so each pair is visited once
        box, score = box_in(tree.corners, tree.base + position), scores[tree.order[position]]
        sorted_scores[position] = total = np.float64(score)
        start, stop = search(tree, position, box, ZERO, min_intersection(box, MIN_IOU, IOU, ZERO))
        for i in range(start, stop):
            other = tree.hits[i]
            iou = overlap(box, box_in(tree.corners, tree.base + other), IOU, ZERO)
            agreement = max(iou - MIN_IOU, 0.0) / (1 - MIN_IOU)
            total += agreement * sorted_scores[other]
            sums[other] += agreement * score
        sums[position] = total
        activate(tree, position)
    result = np.empty(count, np.float32)
    for position in range(count):
        result[tree.order[position]] = sums[position] / (sums[position] + HALF_SUPPORT)
    return result
