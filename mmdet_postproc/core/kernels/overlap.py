"""How much two boxes overlap. A box is a tuple (x1, y1, x2, y2) of float32 or float64."""

from __future__ import annotations

from typing import Any, Tuple

import numpy as np

from .jit import leaf

Box = Tuple[Any, Any, Any, Any]

IOU, DIOU, IOS = range(3)
METRICS = {'iou': IOU, 'diou': DIOU, 'ios': IOS}
ZERO = np.float32(0)


@leaf
def box_at(boxes: np.ndarray, row: int) -> Box:
    return boxes[row, 0], boxes[row, 1], boxes[row, 2], boxes[row, 3]


@leaf
def area(box: Box, offset: Any) -> Any:
    return (box[2] - box[0] + offset) * (box[3] - box[1] + offset)


@leaf
def overlap(a: Box, b: Box, metric: int, offset: Any) -> Any:
    """A value in 0..1. Boxes that share no area give 0, and so does a negative DIoU."""
    width = min(a[2], b[2]) - max(a[0], b[0]) + offset
    height = min(a[3], b[3]) - max(a[1], b[1]) + offset
    shared = max(width, ZERO) * max(height, ZERO)
    if metric == IOS:
        value = shared / min(area(a, offset), area(b, offset))
    else:
        value = shared / (area(a, offset) + area(b, offset) - shared)
    if metric == DIOU:
        half = np.float32(0.5)
        dx = ((a[0] - b[0]) + (a[2] - b[2])) * half
        dy = ((a[1] - b[1]) + (a[3] - b[3])) * half
        width = max(a[2], b[2]) - min(a[0], b[0]) + offset
        height = max(a[3], b[3]) - min(a[1], b[1]) + offset
        value -= (dx * dx + dy * dy) / (width * width + height * height)
    return value if value > 0 else ZERO  # also turns the NaN of 0 / 0 into 0


@leaf
def area_needed(box: Box, threshold: float, metric: int, offset: Any) -> float:
    """Any box whose overlap with ``box`` is positive and reaches ``threshold`` shares more."""
    if metric == IOS:
        return 0.0
    return max(0.999 * threshold * area(box, offset), 0.0)
