"""Box voting: each detection moves to the weighted mean of its neighbours."""

from __future__ import annotations

import numpy as np

from .jit import kernel
from .overlap import IOU, ZERO, box_at, min_intersection, overlap
from .tree import activate_all, box_in, build, search

PAA_SIGMA = 0.025  # sigma_t in the PAA paper


@kernel
def vote(
    kept_boxes: np.ndarray,
    kept: np.ndarray,
    boxes: np.ndarray,
    scores: np.ndarray,
    labels: np.ndarray,
    budget: np.ndarray,
    min_iou: float,
    weight_by_iou: bool,
) -> np.ndarray:
    """Return ``kept_boxes`` after voting. A box whose neighbours have no weight is unchanged."""
    tree = build(boxes, labels, budget, len(kept))
    activate_all(tree)
    moved = kept_boxes.copy()
    for row in range(len(kept)):
        box = box_at(kept_boxes, row)
        min_area = min_intersection(box, min_iou, IOU, ZERO)
        start, stop = search(tree, tree.positions[kept[row]], box, ZERO, min_area)
        total = x1 = y1 = x2 = y2 = 0.0
        for i in range(start, stop):
            other = box_in(tree.corners, tree.base + tree.hits[i])
            iou = overlap(box, other, IOU, ZERO)
            if iou > np.float32(min_iou):
                weight = max(np.float64(scores[tree.order[tree.hits[i]]]), 0.0)
                if weight_by_iou:
                    weight *= np.exp(-(1.0 - iou) * (1.0 - iou) / PAA_SIGMA)
                total += weight
                x1, y1 = x1 + weight * other[0], y1 + weight * other[1]
                x2, y2 = x2 + weight * other[2], y2 + weight * other[3]
        if total > 0:
            moved[row, 0], moved[row, 1] = x1 / total, y1 / total
            moved[row, 2], moved[row, 3] = x2 / total, y2 / total
    return moved
