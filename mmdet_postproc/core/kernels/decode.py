"""Kernels for grid priors and box decoding.

The arithmetic is float32 and in mmdet's order of operations, so that the rounding matches.
"""

from __future__ import annotations

import math

import numpy as np

from .jit import kernel, leaf
from .simd import power_of_two

_LN2 = math.log(2)


@kernel
def grid_priors(indices: np.ndarray, origins: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Compute the prior at each (level, prior index) by shifting a base prior to its cell.

    Each row of ``levels`` holds the level's first row in ``origins``, its number of rows there, the
    map's width, and the x and y strides.
    """
    priors = np.empty((len(indices), origins.shape[1]), np.float32)
    for i in range(len(indices)):
        level, prior = np.uint64(indices[i, 0]), np.uint64(indices[i, 1])
        anchors, width = np.uint64(levels[level, 1]), np.uint64(levels[level, 2])
        cell = prior // anchors if anchors > 1 else prior
        origin, row = np.uint64(levels[level, 0]) + prior - cell * anchors, cell // width
        x = np.float32(cell - row * width) * levels[level, 3]
        y = np.float32(row) * levels[level, 4]
        priors[i, 0], priors[i, 1] = origins[origin, 0] + x, origins[origin, 1] + y
        if origins.shape[1] == 4:
            priors[i, 2], priors[i, 3] = origins[origin, 2] + x, origins[origin, 3] + y
    return priors


@leaf
def _clamp(value: float, low: float, high: float) -> float:
    """Clamp a value. NaN propagates, so that its box is dropped later."""
    value = low if value < low else value
    return high if value > high else value


@kernel
def boxes_from_distances(points: np.ndarray, distances: np.ndarray, bounds: tuple) -> np.ndarray:
    """Decode distances to the four sides. ``bounds`` is (min coordinate, max x, max y)."""
    boxes, low = np.empty((len(points), 4), np.float32), np.float32(bounds[0])
    for i in range(len(points)):
        for axis in range(2):
            high = np.float32(bounds[1 + axis])
            boxes[i, axis] = _clamp(points[i, axis] - distances[i, axis], low, high)
            boxes[i, axis + 2] = _clamp(points[i, axis] + distances[i, axis + 2], low, high)
    return boxes


@kernel
def boxes_from_deltas(
    anchors: np.ndarray, deltas: np.ndarray, bounds: tuple, means: tuple, stds: tuple, limits: tuple
) -> np.ndarray:
    """Decode (dx, dy, dw, dh). ``limits`` is (max centre shift, min and max log scale)."""
    boxes = np.empty((len(anchors), 4), np.float32)
    low, half = np.float32(bounds[0]), np.float32(0.5)
    max_shift = np.float32(limits[0])
    min_scale, max_scale = np.float32(limits[1]), np.float32(limits[2])
    for i in range(len(anchors)):
        for axis in range(2):
            shift = deltas[i, axis] * np.float32(stds[axis]) + np.float32(means[axis])
            scale = deltas[i, axis + 2] * np.float32(stds[axis + 2]) + np.float32(means[axis + 2])
            side = anchors[i, axis + 2] - anchors[i, axis]
            centre = (anchors[i, axis] + anchors[i, axis + 2]) * half
            centre += _clamp(side * shift, -max_shift, max_shift)
            side *= np.exp(_clamp(scale, min_scale, max_scale))
            high = np.float32(bounds[1 + axis])
            boxes[i, axis] = _clamp(centre - side * half, low, high)
            boxes[i, axis + 2] = _clamp(centre + side * half, low, high)
    return boxes


@kernel
def scaled_boxes(boxes: np.ndarray, scale_x: float, scale_y: float) -> np.ndarray:
    """Scale (n, 4) boxes. NumPy's broadcasting is ten times slower on such short rows."""
    scaled, x, y = np.empty((len(boxes), 4), np.float32), np.float32(scale_x), np.float32(scale_y)
    for i in range(len(boxes)):
        scaled[i, 0], scaled[i, 1] = boxes[i, 0] * x, boxes[i, 1] * y
        scaled[i, 2], scaled[i, 3] = boxes[i, 2] * x, boxes[i, 3] * y
    return scaled


@leaf
def _exp(value: float) -> float:
    """``exp`` on [-80, 0] to float32 precision. Unlike the library's, it vectorizes."""
    bounded = value if value > np.float32(-80) else np.float32(-80)
    exponent = np.rint(bounded * np.float32(1 / _LN2))
    # The first part of ln 2 has so few bits that its product is exact.
    remainder = bounded - exponent * np.float32(355 / 512) - exponent * np.float32(_LN2 - 355 / 512)
    series = np.float32(1 / 720)
    for factorial in (120, 24, 6, 2, 1, 1):
        series = series * remainder + np.float32(1 / factorial)
    return series * power_of_two(np.int32(exponent)) if value == value else value


@leaf
def _mean_bins(logits: np.ndarray, scratch: np.ndarray, means: np.ndarray) -> None:
    """Compute each row's expected index under its softmax, transposed to vectorize over rows."""
    rows, bins = logits.shape
    maxima, totals = scratch[bins], scratch[bins + 1]
    for row in range(rows):
        maxima[row], totals[row], means[row] = -np.inf, 0, 0
    for index in range(bins):
        for row in range(rows):
            scratch[index, row] = logits[row, index]
        for row in range(rows):
            maxima[row] = max(maxima[row], scratch[index, row])
    for index in range(bins):
        for row in range(rows):
            weight = _exp(scratch[index, row] - maxima[row])
            totals[row] += weight
            means[row] += weight * np.float32(index)
    for row in range(rows):
        means[row] /= totals[row]


@kernel
def centres_and_distances(
    anchors: np.ndarray, logits: np.ndarray, strides: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Decode GFL. ``logits`` has four rows per anchor, one per side, with bins a stride apart."""
    count, step = len(anchors), 256
    centres, distances = np.empty((count, 2), np.float32), np.empty((count, 4), np.float32)
    means = np.empty(4 * count, np.float32)
    scratch = np.empty((logits.shape[1] + 2, step), np.float32)
    for start in range(0, 4 * count, step):
        _mean_bins(logits[start : start + step], scratch, means[start : start + step])
    for i in range(count):
        for axis in range(2):
            centres[i, axis] = (anchors[i, axis] + anchors[i, axis + 2]) * np.float32(0.5)
        for side in range(4):
            distances[i, side] = means[4 * i + side] * strides[i]
    return centres, distances


@kernel
def boxes_from_buckets(
    anchors: np.ndarray, preds: np.ndarray, bounds: tuple, buckets: float, scale: float
) -> tuple[np.ndarray, np.ndarray]:
    """Decode SABL's boxes and confidences. With mmdet's coder a prediction takes 2.5 times as long.

    A row of ``preds`` holds the bucket logits of the left, right, top and bottom side, and then
    the offsets in the same order.
    """
    boxes, confidence = np.empty((len(anchors), 4), np.float32), np.zeros(len(anchors), np.float32)
    size, half = preds.shape[1] // 8, np.float32(0.5)
    for i in range(len(anchors)):
        for side in range(4):
            axis, is_far, start = side >> 1, side & 1, side * size
            first, second = start, -1
            for other in range(start + 1, start + size):
                if preds[i, other] > preds[i, first]:
                    first, second = other, first
                elif second < 0 or preds[i, other] > preds[i, second]:
                    second = other
            total = np.float32(0)
            for other in range(start, start + size):
                total += np.exp(preds[i, other] - preds[i, first])
            mass = np.float32(1)
            if second >= 0 and abs(first - second) == 1:  # the two best buckets are adjacent
                mass += np.exp(preds[i, second] - preds[i, first])
            confidence[i] += mass / total * np.float32(0.25)

            centre = (anchors[i, axis] + anchors[i, axis + 2]) * half
            radius = half * ((anchors[i, axis + 2] - anchors[i, axis]) * np.float32(scale))
            step = ((centre + radius) - (centre - radius)) / np.float32(buckets)
            inward = (half + np.float32(first - start)) * step
            edge = (centre + radius) - inward if is_far else (centre - radius) + inward
            edge -= preds[i, 4 * size + first] * step
            boxes[i, axis + 2 * is_far] = _clamp(
                edge, np.float32(bounds[0]), np.float32(bounds[1 + axis])
            )
    return boxes, confidence
