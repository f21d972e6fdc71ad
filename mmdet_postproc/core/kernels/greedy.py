"""Hard NMS and Soft-NMS: keep the best box, decay the boxes that it overlaps, repeat."""

from __future__ import annotations

import numpy as np

from .jit import kernel, leaf
from .limit import admit, for_class, lowest
from .overlap import ZERO, min_intersection, overlap
from .simd import FANOUT, block_max
from .sorting import score_rank
from .tree import Tree, activate_all, box_in, build, deactivate, parent, search

HARD, NAIVE, LINEAR, GAUSSIAN = range(4)
DECAYS = {'naive': NAIVE, 'linear': LINEAR, 'gaussian': GAUSSIAN}

_REMOVED = -(2**63)
_INDEX_MASK = 2**32 - 1


@leaf
def _key(score: float, index: int) -> int:
    """A key that orders by score. Of equal scores, the lower index has the larger key."""
    return score_rank(score) << 32 | (_INDEX_MASK - index)


@leaf
def _update_ancestors(keys: np.ndarray, slot: int) -> None:
    """Update the slots above a changed one, so that each holds the maximum of its block."""
    while slot >= FANOUT:
        best = block_max(keys, slot & -FANOUT)
        slot = parent(slot)
        if keys[slot] == best:
            return
        keys[slot] = best


@leaf
def _decayed(score: float, iou: float, threshold: float, decay: int, sigma: float) -> float:
    if decay == HARD:
        return np.float32(-np.inf) if iou > threshold else score
    if decay == GAUSSIAN:
        return score * np.exp(-(iou * iou) / sigma)
    if iou < threshold:
        return score
    return ZERO if decay == NAIVE else score * (np.float32(1) - iou)


@leaf
def _remove(tree: Tree, keys: np.ndarray, position: int) -> None:
    keys[tree.base + position] = _REMOVED
    deactivate(tree, position)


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
    gaussian_sigma: float,
    min_score: float,
    max_num: int,
    conf_thr: np.ndarray,
    max_per_class: np.ndarray,
    max_total: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and scores of the kept detections, by descending score.

    Scores only decrease, so the limits are applied inside the loop, which stops after the last
    detection that can be kept.
    """
    count, offset, sigma = len(scores), np.float32(box_offset), np.float32(gaussian_sigma)
    score_thr = max(np.float32(min_score), lowest(conf_thr))
    min_threshold = 0.0 if decay == GAUSSIAN else lowest(thresholds)
    has_class_limits = len(max_per_class) > 0 or len(conf_thr) > 1
    tree = build(boxes, groups, budget, count if has_class_limits else max_total)
    activate_all(tree)
    keys = np.full(len(tree.active) * FANOUT, _REMOVED, np.int64)
    current = np.empty(count, np.float32)
    for position in range(count):
        index = tree.order[position]
        current[position] = scores[index]
        if scores[index] >= score_thr:
            keys[tree.base + position] = _key(scores[index], index)
        else:
            deactivate(tree, position)
    for slot in range(tree.base, tree.base + count, FANOUT):
        _update_ancestors(keys, slot)

    kept = np.empty(min(count, max_total), np.int64)
    kept_scores = np.empty(len(kept), np.float32)
    remaining, num_kept = max_per_class.copy(), 0
    for _ in range(max_num):
        best = block_max(keys, 0)
        if best == _REMOVED or num_kept == len(kept):
            break
        index = _INDEX_MASK - (best & _INDEX_MASK)
        position = tree.positions[index]
        if admit(current[position], labels, index, conf_thr, remaining):
            kept[num_kept], kept_scores[num_kept] = index, current[position]
            num_kept += 1
        _remove(tree, keys, position)
        changed = tree.base + position
        # Skip a search that cannot change a score: many identical boxes would take quadratic time.
        if min_threshold < 1 if decay == HARD else current[position] > 0:
            box = box_in(tree.corners, changed)
            min_area = min_intersection(box, min_threshold, metric, offset)
            if decay == NAIVE and min_threshold == 0:
                min_area = -1.0  # an overlap of 0 reaches this threshold too
            start, stop = search(tree, position, box, offset, min_area)
            for i in range(start, stop):
                other = tree.hits[i]
                slot, index = tree.base + other, tree.order[other]
                threshold = for_class(thresholds, labels, index)
                iou = overlap(box, box_in(tree.corners, slot), metric, offset)
                score = _decayed(current[other], iou, threshold, decay, sigma)
                if score == current[other]:
                    continue
                if slot >> 4 != changed >> 4:
                    _update_ancestors(keys, changed)
                changed, current[other] = slot, score
                if score >= score_thr and score > -np.inf:
                    keys[slot] = _key(score, index)
                else:
                    _remove(tree, keys, other)
        _update_ancestors(keys, changed)
    return kept[:num_kept], kept_scores[:num_kept]
