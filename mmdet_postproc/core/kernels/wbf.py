"""Weighted boxes fusion."""

from __future__ import annotations

import numpy as np

from .jit import kernel, leaf
from .limit import for_class, lowest
from .overlap import IOU, ZERO, Box, box_at, min_intersection, overlap
from .sorting import arange, sort_by
from .tree import Tree, activate, build, move, search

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
    """A float32 box for the index that strictly contains the float64 one, even a point."""
    pad = 2e-7 * max(abs(box[0]), abs(box[1]), abs(box[2]), abs(box[3]), 1e-9)
    return (
        np.float32(box[0] - pad),
        np.float32(box[1] - pad),
        np.float32(box[2] + pad),
        np.float32(box[3] + pad),
    )


@leaf
def _has_source(cluster: int, source: int, sources: np.ndarray, next_member: np.ndarray) -> bool:
    member = cluster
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
    total_confidence: np.ndarray,
    cluster_of: np.ndarray,
    sources: np.ndarray,
    next_member: np.ndarray,
) -> None:
    """Assign each box to a cluster, which is identified by the index of its best member.

    Each box starts as a cluster of one, in ``fused`` and ``total_confidence``. Unless
    ``next_member`` is empty, it is a linked list of each cluster's members, and a cluster takes at
    most one box per source.
    """
    min_threshold, one_per_source = lowest(thresholds), len(next_member) > 0
    for index in order:
        position, box = tree.positions[index], box_at(fused, index)
        min_area = min_intersection(box, min_threshold, IOU, ZERO)
        start, stop = search(tree, position, _enclosing(box), ZERO, min_area)
        cluster, best = -1, for_class(thresholds, labels, index)
        for i in range(start, stop):
            other = tree.order[tree.hits[i]]
            iou = overlap(box, box_at(fused, other), IOU, ZERO)
            if one_per_source:
                if _has_source(other, sources[index], sources, next_member):
                    continue
                if box == box_at(fused, other):
                    iou = 2.0  # a copy always matches, even if it has no area
            wins_tie = cluster >= 0 and (keys[other], other) < (keys[cluster], cluster)
            if iou > best or (iou == best and wins_tie):
                cluster, best = other, iou
        if cluster < 0:
            activate(tree, position)
            continue
        cluster_of[index] = cluster
        if one_per_source:
            next_member[index], next_member[cluster] = next_member[cluster], index
        total_confidence[cluster] += total_confidence[index]
        if total_confidence[index] > 0:
            fraction = total_confidence[index] / total_confidence[cluster]
            for column in range(4):
                fused[cluster, column] += fraction * (box[column] - fused[cluster, column])
            move(tree, tree.positions[cluster], _enclosing(box_at(fused, cluster)))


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
    confidence, index_boxes = np.empty(count, np.float64), np.empty((count, 4), np.float32)
    keys, bits = np.empty(count, np.int64), confidence.view(np.int64)
    for i in range(count):
        confidence[i] = scores[i] * weights[sources[i]]
        keys[i] = -(bits[i] & (2**63 - 1))  # non-negative floats sort as their bits do
        index_boxes[i, 0], index_boxes[i, 1], index_boxes[i, 2], index_boxes[i, 3] = _enclosing(
            box_at(boxes, i)
        )
    tree, order = build(index_boxes, groups, budget, count), sort_by(keys, arange(count))
    cluster_of, fused = arange(count), boxes.copy()
    total_confidence, links = (
        confidence.copy(),
        np.full(count if conf_type == MATCHED_AVG else 0, -1, np.int64),
    )
    _cluster(
        tree, order, keys, labels, thresholds, fused, total_confidence, cluster_of, sources, links
    )
    weight_sum = max_weight = 0.0
    for weight in weights:
        weight_sum, max_weight = weight_sum + weight, max(max_weight, weight)

    members = sort_by(cluster_of, arange(count))
    last_seen = np.full(len(weights), -1, np.int64)
    kept, fused_scores = np.empty(count, np.int64), np.empty(count, np.float64)
    num_clusters = at = 0
    while at < count:
        cluster = cluster_of[members[at]]
        size, total, box_weight, model_weight, max_score = 0, 0.0, 0.0, 0.0, 1.0
        while at < count and cluster_of[members[at]] == cluster:
            member = members[at]
            source = sources[member]
            size, total, at = size + 1, total + confidence[member], at + 1
            box_weight, max_score = box_weight + weights[source], max(max_score, scores[member])
            if last_seen[source] != cluster:
                last_seen[source] = cluster
                model_weight += weights[source]
        if conf_type == MAX:
            score = confidence[cluster] / max_weight
        elif conf_type == BOX_AND_MODEL_AVG:
            score = total / box_weight * model_weight / weight_sum if box_weight else 0.0
        elif conf_type == ABSENT_MODEL_AWARE_AVG:
            score = total / (box_weight + weight_sum - model_weight)
        elif allows_overflow or conf_type == MATCHED_AVG:
            score = total / weight_sum
        else:
            score = min(total / size * min(size, len(weights)) / weight_sum, max_score)
        kept[num_clusters], fused_scores[num_clusters] = cluster, score
        for column in range(4):
            fused[num_clusters, column] = fused[
                cluster, column
            ]  # in place, as num_clusters <= cluster
        num_clusters += 1
    return kept[:num_clusters], fused[:num_clusters], fused_scores[:num_clusters]
