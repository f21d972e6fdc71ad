"""Matrix NMS without the IoU matrix: only boxes that overlap can decay each other."""

from __future__ import annotations

import numpy as np

from .jit import kernel
from .overlap import IOU, ZERO, box_at, overlap
from .sorting import arange, sort_by_score
from .tree import activate, box_in, build, search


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
    compensate_iou = np.empty(len(scores), np.float64)  # by position: max IoU with a better box
    decayed = np.empty(len(scores), np.float32)
    for index in sort_by_score(scores, arange(len(scores))):
        position, box = tree.positions[index], box_at(boxes, index)
        start, stop = search(tree, position, box, ZERO, 0.0)
        max_iou, exponent, ratio = 0.0, 0.0, 1.0
        for i in range(start, stop):
            other = tree.hits[i]
            iou = np.float64(overlap(box, box_in(tree.corners, tree.base + other), IOU, ZERO))
            max_iou = max(max_iou, iou)
            if gaussian:
                exponent = max(exponent, iou * iou - compensate_iou[other] * compensate_iou[other])
            else:
                ratio = min(ratio, (1 - iou) / (1 - compensate_iou[other]))
        compensate_iou[position] = max_iou
        decayed[index] = scores[index] * (np.exp(-sigma * exponent) if gaussian else ratio)
        if max_iou < 1:  # a duplicate of a better box decays nothing, and would divide by zero
            activate(tree, position)
    return decayed
