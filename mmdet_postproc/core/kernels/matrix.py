"""Matrix NMS, without the matrix: only boxes that overlap can lower each other."""

from __future__ import annotations

import numpy as np

from .jit import kernel
from .overlap import IOU, ZERO, box_at, overlap
from .sorting import counting, sort_by_score
from .tree import box_in, build, search, wake


@kernel
def matrix_scores(
    boxes: np.ndarray,
    scores: np.ndarray,
    groups: np.ndarray,
    budget: np.ndarray,
    gaussian: bool,
    sigma: float,
) -> np.ndarray:
    """Return each box's decayed score."""
    tree = build(boxes, groups, budget, len(scores))
    covered = np.empty(len(scores), np.float64)  # by position: largest IoU with a better box
    decayed = np.empty(len(scores), np.float32)
    for index in sort_by_score(scores, counting(len(scores))):
        position, box = tree.positions[index], box_at(boxes, index)
        start, stop = search(tree, position, box, ZERO, 0.0)
        most, exponent, ratio = 0.0, 0.0, 1.0
        for i in range(start, stop):
            other = tree.found[i]
            iou = np.float64(overlap(box, box_in(tree.corners, tree.base + other), IOU, ZERO))
            most = max(most, iou)
            if gaussian:
                exponent = max(exponent, iou * iou - covered[other] * covered[other])
            else:
                ratio = min(ratio, (1 - iou) / (1 - covered[other]))
        covered[position] = most
        decayed[index] = scores[index] * (np.exp(-sigma * exponent) if gaussian else ratio)
        if most < 1:  # an exact copy of a better box can lower nothing, and would divide by zero
            wake(tree, position)
    return decayed
