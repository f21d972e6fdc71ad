"""Slow, obviously right versions of each stage, written from the formulas.

Geometry is float32, as the kernels' is, so that a threshold cuts both at the same place.
"""

import math

import numpy as np
import torch

from mmdet_postproc.core.select.activation import sigmoid

F = np.float32


def overlap(a, b, metric='iou', offset=0):
    def side(low, high):
        return high - low + F(offset)

    def area(box):
        return side(box[0], box[2]) * side(box[1], box[3])

    width, height = (side(max(a[i], b[i]), min(a[i + 2], b[i + 2])) for i in (0, 1))
    if width <= 0 or height <= 0:
        return F(0)
    intersection = width * height
    if metric == 'ios':
        return intersection / min(area(a), area(b))
    value = intersection / (area(a) + area(b) - intersection)
    if metric == 'diou':
        dx, dy = (((a[i] - b[i]) + (a[i + 2] - b[i + 2])) / F(2) for i in (0, 1))
        width, height = (side(min(a[i], b[i]), max(a[i + 2], b[i + 2])) for i in (0, 1))
        value -= (dx * dx + dy * dy) / (width * width + height * height)
    return max(value, F(0))


def by_score(pairs):
    return sorted(pairs, key=lambda pair: (-pair[1], pair[0]))


def greedy(
    boxes, scores, groups, thresholds, method, metric='iou', offset=0, sigma=0.5, min_score=0
):
    """[(index, score)] of hard NMS or Soft-NMS. ``thresholds`` has one entry for each box."""
    remaining = {
        i: F(score) for i, score in enumerate(scores) if method == 'hard' or score >= F(min_score)
    }
    kept = []
    while remaining:
        best = by_score(remaining.items())[0][0]
        kept.append((best, remaining.pop(best)))
        for i in [i for i in remaining if groups[i] == groups[best]]:
            iou = overlap(boxes[best], boxes[i], metric, offset)
            if method == 'gaussian':
                remaining[i] *= F(math.exp(-(iou * iou) / F(sigma)))
            elif method != 'hard' and iou >= F(thresholds[i]):
                remaining[i] *= F(1) - iou if method == 'linear' else F(0)
            if iou > F(thresholds[i]) if method == 'hard' else remaining[i] < F(min_score):
                del remaining[i]
    return kept


def matrix(boxes, scores, groups, kernel, sigma):
    """Every box's decayed score."""

    def f(x):
        return 1 - float(x) if kernel == 'linear' else math.exp(-sigma * float(x) ** 2)

    order = [i for i, _ in by_score(enumerate(scores))]
    better = {j: [i for i in order[:k] if groups[i] == groups[j]] for k, j in enumerate(order)}
    max_iou = {j: max((overlap(boxes[i], boxes[j]) for i in better[j]), default=0) for j in order}
    return [
        scores[j]
        * min(
            (f(overlap(boxes[i], boxes[j])) / f(max_iou[i]) for i in better[j] if f(max_iou[i])),
            default=1,
        )
        for j in range(len(scores))
    ]


def wbf(boxes, scores, groups, thresholds):
    """{best member: fused box} for the boxes of one head."""
    boxes, scores, clusters = boxes.astype(float), scores.astype(float), []

    def fused(members):
        return np.average(boxes[members], 0, scores[members])

    for i, _ in by_score(enumerate(scores)):
        eligible = [members for members in clusters if groups[members[0]] == groups[i]]
        ious = [overlap(boxes[i], fused(members)) for members in eligible]
        if ious and max(ious) > thresholds[i]:
            eligible[int(np.argmax(ious))].append(i)
        else:
            clusters.append([i])
    return {members[0]: fused(members) for members in clusters}


def matched_wbf(boxes, scores, labels, sources, weights, threshold):
    """{best member: fused box and score}, with one box of each source to a cluster."""
    boxes, confidence, clusters = boxes.astype(float), scores * weights[sources], []

    def fused(members):
        return np.average(boxes[members], 0, confidence[members])

    for i, _ in by_score(enumerate(confidence)):
        eligible = [
            m for m in clusters if labels[m[0]] == labels[i] and sources[i] not in sources[m]
        ]
        ious = [overlap(boxes[i], fused(members)) for members in eligible]
        if ious and max(ious) > threshold:
            eligible[int(np.argmax(ious))].append(i)
        else:
            clusters.append([i])
    return {m[0]: [*fused(m), confidence[m].sum() / weights.sum()] for m in clusters}


def consensus(boxes, scores, labels, weight):
    """Every box's new score."""
    result = []
    for i, (box, score) in enumerate(zip(boxes, scores)):
        others = [j for j in np.flatnonzero(labels == labels[i]) if j != i]
        total = score + sum(scores[j] * max(2 * overlap(box, boxes[j]) - 1, 0) for j in others)
        result.append(score ** (1 - weight) * (total / (total + 4)) ** weight)
    return np.array(result)


def correct(box, fractions, image_size=(np.inf, np.inf)):
    """One box after ``box_correction``."""
    moved = []
    for side, (coordinate, fraction) in enumerate(zip(box, fractions)):
        axis = side % 2
        shifted = coordinate + fraction * (box[axis + 2] - box[axis])
        moved.append(np.clip(shifted, min(coordinate, 0), max(coordinate, image_size[axis])))
    return moved


def vote(box, label, boxes, scores, labels, method, min_iou):
    """One box after voting."""
    weights = []
    for other, score, other_label in zip(boxes, scores, labels):
        iou = overlap(box, other)
        closeness = math.exp(-((1 - float(iou)) ** 2) / 0.025) if method == 'paa' else 1
        weights.append(float(score) * closeness * (other_label == label and iou > F(min_iou)))
    return np.average(boxes, 0, weights) if sum(weights) else box


def limit(kept, labels, conf_thr, max_per_class, max_per_img):
    """The [(index, score)] of ``kept`` that are within the limits."""
    result = []
    for index, score in kept:
        label = labels[index]
        earlier = sum(labels[other] == label for other, _ in result)
        if score >= F(conf_thr[label]) and earlier < max_per_class[label]:
            result.append((index, score))
    return result[:max_per_img]


def select(cls_maps, factor_maps, classes, selection, fuse, activated=False):
    """[(level, prior, label)] of one image, from maps of shape (anchors * channels, H, W)."""
    chosen, pools = [], {}
    for level, (cls_map, factor_map) in enumerate(zip(cls_maps, factor_maps)):
        raw = cls_map.float().permute(1, 2, 0).reshape(-1, classes)
        factors = factor_map.float().permute(1, 2, 0).reshape(-1, 1).expand_as(raw)
        scores, factors = (t.numpy() if activated else sigmoid(t).numpy() for t in (raw, factors))
        kinds = {'cls': scores, 'fused': fuse(scores, np.ascontiguousarray(factors))}
        best = torch.nan_to_num(raw, nan=-math.inf).argmax(1)
        for prior, label in np.ndindex(*raw.shape):
            if np.isnan(scores[prior, label]) or np.isnan(factors[prior, 0]):
                continue
            uses_fused = 'fused' in (selection.threshold_on, selection.topk_on)
            if uses_fused and not np.isfinite(kinds['fused'][prior, label]):
                continue
            if not selection.multi_label and label != best[prior]:
                continue
            tested, threshold = kinds[selection.threshold_on][prior, label], F(selection.score_thr)
            if not (tested >= threshold if selection.inclusive else tested > threshold):
                continue
            if factors[prior, 0] >= F(selection.factor_thr or -np.inf):
                pool = pools.setdefault(0 if selection.topk_scope == 'image' else level, [])
                pool.append(((level, prior, label), kinds[selection.topk_on][prior, label]))
    for pool in pools.values():
        places = [place for place, _ in by_score(pool)]
        if selection.topk_scope == 'priors':
            priors = list(dict.fromkeys(place[1] for place in places))[: selection.nms_pre]
            chosen += [place for place in places if place[1] in priors]
        else:
            chosen += places[: selection.nms_pre]
    return chosen


def finish(boxes, scores, labels, stages, image_size=None):
    """Boxes, scores and labels after every stage that follows fusion and ``min_bbox_size``."""
    nms, count = stages.method, labels.max() + 1
    params = nms.params
    class_groups = stages.suppression.class_groups
    groups = labels if class_groups is None else class_groups[labels]
    groups = groups * (not nms.class_agnostic)
    thresholds = np.resize(params.get('iou_threshold', 0), count)[labels]
    moved = dict(enumerate(boxes))
    if nms.type == 'wbf':
        moved = wbf(boxes, scores, groups, thresholds)
        kept = [(index, scores[index]) for index in moved]
    elif nms.type == 'matrix_nms':
        decayed = matrix(boxes, scores, groups, params['kernel'], params['sigma'])
        kept = by_score(pair for pair in enumerate(decayed) if pair[1] >= params['min_score'])
    else:
        keys = [params.get(key) for key in ('metric', 'offset', 'sigma', 'min_score')]
        kept = greedy(boxes, scores, groups, thresholds, params.get('method', 'hard'), *keys)
    limits = stages.limits
    conf_thr, caps, max_per_img = limits.conf_thr, limits.max_per_class, limits.max_per_img
    caps = np.resize(caps if len(caps) else np.inf, count)
    rows, kept_scores = zip(*limit(kept, labels, np.resize(conf_thr, count), caps, max_per_img))
    kept_boxes = [moved[row] for row in rows]
    if stages.voting:
        voters = (boxes, scores, labels, stages.voting.method, stages.voting.iou)
        kept_boxes = [vote(box, labels[row], *voters) for row, box in zip(rows, kept_boxes)]
    if stages.box_correction is not None:
        fractions = np.resize(stages.box_correction.offsets, (count, 4))[labels[list(rows)]]
        kept_boxes = [correct(*pair, image_size) for pair in zip(kept_boxes, fractions)]
    return np.array(kept_boxes), np.array(kept_scores), labels[list(rows)]


def arrays(instances):
    """The boxes, scores and labels of an ``Instances``."""
    return instances.boxes, instances.scores, instances.labels
