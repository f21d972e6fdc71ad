"""Weighted boxes fusion."""

from __future__ import annotations

import numpy as np

from .jit import kernel, leaf
from .limit import for_class, lowest
from .overlap import IOU, ZERO, Box, area_needed, box_at, overlap
from .sorting import counting, sort_by
from .tree import Tree, build, move, search, wake

AVG, MAX, BOX_AND_MODEL_AVG, ABSENT_MODEL_AWARE_AVG, MATCHED_AVG = range(5)
CONF_TYPES = {
    'avg': AVG,
    'max': MAX,
    'box_and_model_avg': BOX_AND_MODEL_AVG,
    'absent_model_aware_avg': ABSENT_MODEL_AWARE_AVG,
    'matched_avg': MATCHED_AVG,
}


@leaf
def _enclosing(box: Box) -> Box:
    """A float32 box for the index that is larger than the float64 one, even than a point."""
    pad = 2e-7 * max(abs(box[0]), abs(box[1]), abs(box[2]), abs(box[3]), 1e-9)
    return (
        np.float32(box[0] - pad),
        np.float32(box[1] - pad),
        np.float32(box[2] + pad),
        np.float32(box[3] + pad),
    )


@leaf
def _has_source(leader: int, source: int, sources: np.ndarray, next_member: np.ndarray) -> bool:
    member = leader
    while member >= 0 and sources[member] != source:
        member = next_member[member]
    return member >= 0


@leaf
def _cluster(
    tree: Tree,
    order: np.ndarray,
    keys: np.ndarray,
    labels: np.ndarray,
    thresholds: np.ndarray,
    fused: np.ndarray,
    mass: np.ndarray,
    leaders: np.ndarray,
    sources: np.ndarray,
    next_member: np.ndarray,
) -> None:
    """Let each box join a leader. It starts as its own, with its own ``fused`` box and ``mass``.

    Unless ``next_member`` is empty, it links the members of each cluster, and a cluster takes one
    box of each source at most.
    """
    least, one_of_each = lowest(thresholds), len(next_member) > 0
    for index in order:
        position, box = tree.positions[index], box_at(fused, index)
        needed = area_needed(box, least, IOU, ZERO)
        start, stop = search(tree, position, _enclosing(box), ZERO, needed)
        leader, best = -1, for_class(thresholds, labels, index)
        for i in range(start, stop):
            other = tree.order[tree.found[i]]
            iou = overlap(box, box_at(fused, other), IOU, ZERO)
            if one_of_each:
                if _has_source(other, sources[index], sources, next_member):
                    continue
                if box == box_at(fused, other):
                    iou = 2.0  # a copy always matches, even if it has no area
            wins_tie = leader >= 0 and (keys[other], other) < (keys[leader], leader)
            if iou > best or (iou == best and wins_tie):
                leader, best = other, iou
        if leader < 0:
            wake(tree, position)
            continue
        leaders[index] = leader
        if one_of_each:
            next_member[index], next_member[leader] = next_member[leader], index
        mass[leader] += mass[index]
        if mass[index] > 0:
            share = mass[index] / mass[leader]
            for column in range(4):
                fused[leader, column] += share * (box[column] - fused[leader, column])
            move(tree, tree.positions[leader], _enclosing(box_at(fused, leader)))


@kernel
def fuse_boxes(
    boxes: np.ndarray,
    scores: np.ndarray,
    labels: np.ndarray,
    groups: np.ndarray,
    budget: np.ndarray,
    thresholds: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    conf_type: int,
    allows_overflow: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each cluster's best member, fused box and score. Floats are float64, scores >= 0.

    ``sources`` names the model or view of each box, as an index into ``weights``.
    """
    count = len(scores)
    confidence, rough = np.empty(count, np.float64), np.empty((count, 4), np.float32)
    keys, bits = np.empty(count, np.int64), confidence.view(np.int64)
    for i in range(count):
        confidence[i] = scores[i] * weights[sources[i]]
        keys[i] = -(bits[i] & (2**63 - 1))  # floats from 0 up order as their bits do
        rough[i, 0], rough[i, 1], rough[i, 2], rough[i, 3] = _enclosing(box_at(boxes, i))
    tree, order = build(rough, groups, budget, count), sort_by(keys, counting(count))
    leaders, fused = counting(count), boxes.copy()
    mass, links = confidence.copy(), np.full(count if conf_type == MATCHED_AVG else 0, -1, np.int64)
    _cluster(tree, order, keys, labels, thresholds, fused, mass, leaders, sources, links)
    all_weight = top_weight = 0.0
    for weight in weights:
        all_weight, top_weight = all_weight + weight, max(top_weight, weight)

    members = sort_by(leaders, counting(count))
    last_seen = np.full(len(weights), -1, np.int64)
    kept, fused_scores = np.empty(count, np.int64), np.empty(count, np.float64)
    clusters = at = 0
    while at < count:
        leader = leaders[members[at]]
        size, total, box_weight, model_weight, ceiling = 0, 0.0, 0.0, 0.0, 1.0
        while at < count and leaders[members[at]] == leader:
            member = members[at]
            source = sources[member]
            size, total, at = size + 1, total + confidence[member], at + 1
            box_weight, ceiling = box_weight + weights[source], max(ceiling, scores[member])
            if last_seen[source] != leader:
                last_seen[source] = leader
                model_weight += weights[source]
        if conf_type == MAX:
            score = confidence[leader] / top_weight
        elif conf_type == BOX_AND_MODEL_AVG:
            score = total / box_weight * model_weight / all_weight if box_weight else 0.0
        elif conf_type == ABSENT_MODEL_AWARE_AVG:
            score = total / (box_weight + all_weight - model_weight)
        elif allows_overflow or conf_type == MATCHED_AVG:
            score = total / all_weight
        else:
            score = min(total / size * min(size, len(weights)) / all_weight, ceiling)
        kept[clusters], fused_scores[clusters] = leader, score
        for column in range(4):
            fused[clusters, column] = fused[leader, column]  # leaders rise, so none is lost
        clusters += 1
    return kept[:clusters], fused[:clusters], fused_scores[:clusters]
