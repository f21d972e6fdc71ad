"""Matching detections to the ground truth by COCO's rules, and counting the matches."""

from __future__ import annotations

import numpy as np

from ...core.kernels.jit import kernel, leaf
from ...runtime.common import ANY_CLASS, CROWD, OBJECT, UNVERIFIED, VERIFIED

#: The columns of an array of counts. ERROR sums 1 - IoU over the true positives.
TP, FP, ERROR, OBJECTS = range(4)
#: Stands for the IoU of a detection that is neither a true nor a false positive.
IGNORED = -1.0


@leaf
def _overlap(boxes: np.ndarray, row: int, truth: np.ndarray, annotation: int, crowd: bool) -> float:
    """IoU, or for a crowd the intersection over the box's area, rounded as in pycocotools."""
    x, y = np.float64(boxes[row, 0]), np.float64(boxes[row, 1])
    w, h = boxes[row, 2] - x, boxes[row, 3] - y
    width = min(x + w, truth[annotation, 0] + truth[annotation, 2]) - max(x, truth[annotation, 0])
    height = min(y + h, truth[annotation, 1] + truth[annotation, 3]) - max(y, truth[annotation, 1])
    if not (width > 0 and height > 0):
        return 0.0
    intersection = width * height
    return intersection / (
        w * h if crowd else w * h + truth[annotation, 2] * truth[annotation, 3] - intersection
    )


@kernel
def first_cover(
    boxes: np.ndarray, labels: np.ndarray, truth: np.ndarray, truth_labels: np.ndarray, iou: float
) -> np.ndarray:
    """For each annotation of one image, the first box of its class that reaches ``iou``, or -1."""
    result = np.empty(len(truth), np.int64)
    for annotation in range(len(truth)):
        result[annotation] = -1
        for row in range(len(boxes)):
            if (
                labels[row] == truth_labels[annotation]
                and _overlap(boxes, row, truth, annotation, False) >= iou
            ):
                result[annotation] = row
                break
    return result


def covered(
    boxes: np.ndarray, labels: np.ndarray, truth: np.ndarray, truth_labels: np.ndarray, iou: float
) -> np.ndarray:
    """For each annotation of one image, whether a box of its class reaches ``iou``."""
    return first_cover(boxes, labels, truth, truth_labels, iou) >= 0


@kernel
def match(
    boxes: np.ndarray,
    labels: np.ndarray,
    starts: np.ndarray,
    truth: np.ndarray,
    truth_labels: np.ndarray,
    kinds: np.ndarray,
    truth_starts: np.ndarray,
    levels: np.ndarray,
    classes: int,
) -> tuple[np.ndarray, ...]:
    """Greedily match each detection, in score order, to the best unmatched object of its class.

    Args:
        starts: (images + 1,) the first detection of each image. ``truth_starts`` is the same for
            the annotations.
        levels: Up to 16 IoU thresholds.

    Returns:
        For each detection: a bit mask of the levels at which it matches, one of those at which it
        is ignored, its IoU at the first level, and its rank within its image and class. Last, for
        each annotation, a bit mask of the levels at which it is matched.
    """
    count = len(boxes)
    hits, ignored = np.zeros(count, np.uint16), np.zeros(count, np.uint16)
    ious, ranks = np.zeros(count, np.float32), np.zeros(count, np.int32)
    taken, class_counts = np.zeros(len(truth), np.uint16), np.zeros(classes, np.int32)
    near, near_ious = np.empty(len(truth), np.int64), np.empty(len(truth), np.float64)
    min_level = 1.0
    for level in range(len(levels)):
        min_level = min(min_level, levels[level])
    for image in range(len(starts) - 1):
        for row in range(starts[image], starts[image + 1]):
            ranks[row] = class_counts[labels[row]]
            class_counts[labels[row]] += 1
            neighbours, ignore_overlap, is_unverified, is_verified = 0, 0.0, False, False
            for annotation in range(truth_starts[image], truth_starts[image + 1]):
                if truth_labels[annotation] == labels[row] or truth_labels[annotation] == ANY_CLASS:
                    iou = _overlap(boxes, row, truth, annotation, kinds[annotation] == CROWD)
                    is_unverified |= kinds[annotation] == UNVERIFIED
                    is_verified |= kinds[annotation] == VERIFIED
                    if kinds[annotation] != OBJECT:
                        ignore_overlap = max(ignore_overlap, iou)
                    elif iou >= min_level:
                        near[neighbours], near_ious[neighbours] = annotation, iou
                        neighbours += 1
            if is_unverified and not is_verified:
                ignore_overlap = 1.0
            for level in range(len(levels) if neighbours or ignore_overlap else 0):
                bit, best, best_iou = 1 << level, -1, levels[level]
                for i in range(neighbours):
                    if near_ious[i] >= best_iou and not taken[near[i]] & bit:
                        best, best_iou = near[i], near_ious[i]
                if best >= 0:
                    taken[best] |= bit
                    hits[row] |= bit
                elif ignore_overlap >= levels[level]:
                    ignored[row] |= bit
                if level == 0 and (hits[row] or ignored[row]):
                    ious[row] = best_iou if best >= 0 else IGNORED
            if (boxes[row, 2] - boxes[row, 0]) * (boxes[row, 3] - boxes[row, 1]) < 0:
                ignored[row] = 0xFFFF  # COCO's AP skips a negative area, which is in no size range
        for row in range(starts[image], starts[image + 1]):
            class_counts[labels[row]] = 0
    return hits, ignored, ious, ranks, taken


@kernel
def tally(
    bins: np.ndarray, size: int, ious: np.ndarray, images: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """The counts of the detections in each bin, weighted by their images."""
    counts = np.zeros((size, 4))
    for row in range(len(bins)):
        weight = weights[images[row]]
        if ious[row] > 0:
            counts[bins[row], TP] += weight
            counts[bins[row], ERROR] += weight * (1.0 - ious[row])
        elif ious[row] == 0:
            counts[bins[row], FP] += weight
    return counts


@kernel
def average_precision(
    labels: np.ndarray,
    hits: np.ndarray,
    ignored: np.ndarray,
    images: np.ndarray,
    weights: np.ndarray,
    objects: np.ndarray,
    first_level: int,
    levels: int,
    recalls: np.ndarray,
) -> np.ndarray:
    """COCO's AP of each class, from detections sorted by class and then by descending score."""
    result, start = np.zeros(len(objects)), 0
    best = np.empty(len(recalls))
    while start < len(labels):
        label, stop = labels[start], start
        while stop < len(labels) and labels[stop] == label:
            stop += 1
        for level in range(first_level, first_level + levels if objects[label] else 0):
            bit, point, true_positives, counted = 1 << level, 0, 0.0, 0.0
            for i in range(len(best)):
                best[i] = 0.0
            for row in range(start, stop):
                weight = 0.0 if ignored[row] & bit else weights[images[row]]
                counted += weight
                if hits[row] & bit and weight:
                    true_positives += weight
                    while (
                        point + 1 < len(recalls)
                        and recalls[point + 1] <= true_positives / objects[label]
                    ):
                        point += 1
                    best[point] = max(best[point], true_positives / counted)
            envelope = 0.0
            for i in range(point, -1, -1):
                envelope = max(envelope, best[i])
                result[label] += envelope / (levels * len(recalls))
        start = stop
    return result
