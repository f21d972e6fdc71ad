"""The box filter, and the limits ``conf_thr``, ``max_per_class`` and ``max_per_img``."""

from __future__ import annotations

import numpy as np

from .jit import kernel, leaf
from .sorting import arange, sort_by_score


@leaf
def for_class(table: np.ndarray, labels: np.ndarray, index: int) -> float:
    """A box's entry in a table that has one entry per class, or a single one for all."""
    return table[labels[index]] if len(table) > 1 else table[0]


@leaf
def admit(
    score: float, labels: np.ndarray, index: int, conf_thr: np.ndarray, remaining: np.ndarray
) -> bool:
    """Whether the next best detection is kept. If so, it counts against its class's limit.

    ``remaining`` has a count for each class, or is empty without ``max_per_class``.
    """
    if score < for_class(conf_thr, labels, index):
        return False
    if len(remaining) == 0:
        return True
    remaining[labels[index]] -= 1
    return remaining[labels[index]] >= 0


@leaf
def lowest(values: np.ndarray) -> float:
    result = values[0]
    for value in values:
        result = min(result, value)
    return result


@kernel
def best_within_limits(
    scores: np.ndarray,
    labels: np.ndarray,
    max_num: int,
    conf_thr: np.ndarray,
    max_per_class: np.ndarray,
    max_total: int,
) -> np.ndarray:
    """Indices of the kept detections among the top ``max_num``, by descending score."""
    order, remaining, count = sort_by_score(scores, arange(len(scores))), max_per_class.copy(), 0
    for rank in range(min(len(order), max_num)):
        index = order[rank]
        if count < max_total and admit(scores[index], labels, index, conf_thr, remaining):
            order[count] = index
            count += 1
    return order[:count]


@kernel
def usable_rows(
    boxes: np.ndarray, scores: np.ndarray, sizes: np.ndarray, min_size: float
) -> tuple[np.ndarray, bool]:
    """Indices of the finite candidates with both sides over ``min_size``, and if all are finite.

    ``sizes`` holds (n, 2) widths and heights, or is ``boxes`` itself for axis-aligned boxes.
    """
    rows, flat, all_finite = np.empty(len(scores), np.int64), boxes.ravel(), True
    for i in range(len(flat)):
        all_finite &= abs(flat[i]) < np.inf
    for i in range(len(scores)):
        all_finite &= abs(scores[i]) < np.inf
    count, min_side = 0, np.float32(min_size)
    for row in range(len(scores)):
        width, height = sizes[row, 0], sizes[row, 1]
        if sizes.shape[1] > 2:
            width, height = sizes[row, 2] - width, sizes[row, 3] - height
        usable = (width > min_side) & (height > min_side)
        if not all_finite:
            usable &= abs(scores[row]) < np.inf
            for column in range(boxes.shape[1]):
                usable &= abs(boxes[row, column]) < np.inf
        rows[count] = row
        count += usable
    return rows[:count], all_finite
