"""IoU, DIoU and IoS of two boxes. A box is a tuple (x1, y1, x2, y2) of float32 or float64."""

from __future__ import annotations

from typing import Tuple

import numpy as np

from .jit import leaf

Box = Tuple[float, float, float, float]

IOU, DIOU, IOS = range(3)
METRICS = {'iou': IOU, 'diou': DIOU, 'ios': IOS}
ZERO = np.float32(0)


@leaf
def box_at(boxes: np.ndarray, row: int) -> Box:
    return boxes[row, 0], boxes[row, 1], boxes[row, 2], boxes[row, 3]


@leaf
def area(box: Box, offset: float) -> float:
    return (box[2] - box[0] + offset) * (box[3] - box[1] + offset)


@leaf
def overlap(a: Box, b: Box, metric: int, offset: float) -> float:
    """The metric's value in 0..1. Disjoint boxes give 0, and so does a negative DIoU."""
    width = min(a[2], b[2]) - max(a[0], b[0]) + offset
    height = min(a[3], b[3]) - max(a[1], b[1]) + offset
    intersection = max(width, ZERO) * max(height, ZERO)
    if metric == IOS:
        value = intersection / min(area(a, offset), area(b, offset))
    else:
        value = intersection / (area(a, offset) + area(b, offset) - intersection)
    if metric == DIOU:
        half = np.float32(0.5)
        dx = ((a[0] - b[0]) + (a[2] - b[2])) * half
        dy = ((a[1] - b[1]) + (a[3] - b[3])) * half
        width = max(a[2], b[2]) - min(a[0], b[0]) + offset
        height = max(a[3], b[3]) - min(a[1], b[1]) + offset
        value -= (dx * dx + dy * dy) / (width * width + height * height)
    return value if value > 0 else ZERO  # also turns the NaN of 0 / 0 into 0


@leaf
def min_intersection(box: Box, threshold: float, metric: int, offset: float) -> float:
    """A lower bound on the intersection with any box whose overlap reaches ``threshold``."""
    if metric == IOS:
        return 0.0
    return max(0.999 * threshold * area(box, offset), 0.0)
