"""Which candidates are usable, and which detections may leave."""

from __future__ import annotations

from typing import Any

import numpy as np

from .jit import kernel, leaf
from .sorting import counting, sort_by_score


@leaf
def for_class(table: np.ndarray, labels: np.ndarray, index: int) -> Any:
    """A box's entry in a table that has one for each class, or one for them all."""
    return table[labels[index]] if len(table) > 1 else table[0]


@leaf
def admit(
    score: float, labels: np.ndarray, index: int, conf_thr: np.ndarray, room: np.ndarray
) -> bool:
    """Whether the next best detection may leave. If so, it takes a place in its class's room.

    ``room`` has an entry for each class, or is empty when there is no cap.
    """
    if score < for_class(conf_thr, labels, index):
        return False
    if len(room) == 0:
        return True
    room[labels[index]] -= 1
    return room[labels[index]] >= 0


@leaf
def lowest(values: np.ndarray) -> Any:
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
    """Indices, by falling score, of the detections that leave from among the ``max_num`` best."""
    order, room, count = sort_by_score(scores, counting(len(scores))), max_per_class.copy(), 0
    for rank in range(min(len(order), max_num)):
        index = order[rank]
        if count < max_total and admit(scores[index], labels, index, conf_thr, room):
            order[count] = index
            count += 1
    return order[:count]


@kernel
def usable_rows(
    boxes: np.ndarray, scores: np.ndarray, sizes: np.ndarray, min_size: float
) -> tuple[np.ndarray, bool]:
    """Indices of the finite candidates with both sides over ``min_size``, and whether all are
    finite. ``sizes`` holds widths and heights, unless it is ``boxes`` again for upright ones."""
    rows, flat, all_finite = np.empty(len(scores), np.int64), boxes.ravel(), True
    for i in range(len(flat)):
        all_finite &= abs(flat[i]) < np.inf
    for i in range(len(scores)):
        all_finite &= abs(scores[i]) < np.inf
    count, least = 0, np.float32(min_size)
    for row in range(len(scores)):
        width, height = sizes[row, 0], sizes[row, 1]
        if sizes.shape[1] > 2:
            width, height = sizes[row, 2] - width, sizes[row, 3] - height
        usable = (width > least) & (height > least)
        if not all_finite:
            usable &= abs(scores[row]) < np.inf
            for column in range(boxes.shape[1]):
                usable &= abs(boxes[row, column]) < np.inf
        rows[count] = row
        count += usable
    return rows[:count], all_finite
