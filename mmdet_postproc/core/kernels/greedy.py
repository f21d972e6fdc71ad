"""Hard NMS and Soft-NMS: take the best box, lower the boxes that it overlaps, repeat."""

from __future__ import annotations

import numpy as np

from .jit import kernel, leaf
from .limit import admit, for_class, lowest
from .overlap import ZERO, area_needed, overlap
from .simd import FAN, largest
from .sorting import score_rank
from .tree import Tree, box_in, build, parent, search, sleep, wake_all

HARD, NAIVE, LINEAR, GAUSSIAN = range(4)
DECAYS = {'naive': NAIVE, 'linear': LINEAR, 'gaussian': GAUSSIAN}

_GONE = -(2**63)
_INDEX = 2**32 - 1


@leaf
def _key(score: float, index: int) -> int:
    """Orders by score, and equal scores by falling index, so the first comes out on top."""
    return score_rank(score) << 32 | (_INDEX - index)


@leaf
def _refresh(keys: np.ndarray, slot: int) -> None:
    """Restore, above a changed slot, the rule that a slot holds the largest key of its block."""
    while slot >= FAN:
        best = largest(keys, slot & -FAN)
        slot = parent(slot)
        if keys[slot] == best:
            return
        keys[slot] = best


@leaf
def _decayed(score: float, amount: float, threshold: float, decay: int, sigma: float) -> float:
    if decay == HARD:
        return np.float32(-np.inf) if amount > threshold else score
    if decay == GAUSSIAN:
        return score * np.exp(-(amount * amount) / sigma)
    if amount < threshold:
        return score
    return ZERO if decay == NAIVE else score * (np.float32(1) - amount)


@leaf
def _remove(tree: Tree, keys: np.ndarray, position: int) -> None:
    keys[tree.base + position] = _GONE
    sleep(tree, position)


@kernel
def greedy_nms(
    boxes: np.ndarray,
    scores: np.ndarray,
    labels: np.ndarray,
    groups: np.ndarray,
    budget: np.ndarray,
    thresholds: np.ndarray,
    metric: int,
    box_offset: float,
    decay: int,
    spread: float,
    min_score: float,
    max_num: int,
    conf_thr: np.ndarray,
    max_per_class: np.ndarray,
    max_total: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and scores of the detections that leave, best first.

    Scores only fall, so the limits are applied on the way and the loop stops at the last
    detection that can leave.
    """
    count, offset, sigma = len(scores), np.float32(box_offset), np.float32(spread)
    floor = max(np.float32(min_score), lowest(conf_thr))
    least = 0.0 if decay == GAUSSIAN else lowest(thresholds)
    is_filtered = len(max_per_class) > 0 or len(conf_thr) > 1
    tree = build(boxes, groups, budget, count if is_filtered else max_total)
    wake_all(tree)
    keys = np.full(len(tree.awake) * FAN, _GONE, np.int64)
    current = np.empty(count, np.float32)
    for position in range(count):
        index = tree.order[position]
        current[position] = scores[index]
        if scores[index] >= floor:
            keys[tree.base + position] = _key(scores[index], index)
        else:
            sleep(tree, position)
    for slot in range(tree.base, tree.base + count, FAN):
        _refresh(keys, slot)

    kept = np.empty(min(count, max_total), np.int64)
    kept_scores = np.empty(len(kept), np.float32)
    room, left = max_per_class.copy(), 0
    for _ in range(max_num):
        best = largest(keys, 0)
        if best == _GONE or left == len(kept):
            break
        index = _INDEX - (best & _INDEX)
        position = tree.positions[index]
        if admit(current[position], labels, index, conf_thr, room):
            kept[left], kept_scores[left] = index, current[position]
            left += 1
        _remove(tree, keys, position)
        changed = tree.base + position
        # Skip the search where it cannot change a score: a pile of equal boxes would be quadratic.
        if least < 1 if decay == HARD else current[position] > 0:
            box = box_in(tree.corners, changed)
            needed = area_needed(box, least, metric, offset)
            if decay == NAIVE and least == 0:
                needed = -1.0  # an overlap of 0 reaches this threshold too
            start, stop = search(tree, position, box, offset, needed)
            for i in range(start, stop):
                other = tree.found[i]
                slot, index = tree.base + other, tree.order[other]
                threshold = for_class(thresholds, labels, index)
                amount = overlap(box, box_in(tree.corners, slot), metric, offset)
                score = _decayed(current[other], amount, threshold, decay, sigma)
                if score == current[other]:
                    continue
                if slot >> 4 != changed >> 4:
                    _refresh(keys, changed)
                changed, current[other] = slot, score
                if score >= floor and score > -np.inf:
                    keys[slot] = _key(score, index)
                else:
                    _remove(tree, keys, other)
        _refresh(keys, changed)
    return kept[:left], kept_scores[:left]
