"""Upsampling and thresholding mask logits, only in the region where a pixel can be set.

An upsampled pixel is a weighted mean of neighbouring logits, so it reaches the threshold only if
one of them does.
"""

from __future__ import annotations

import numpy as np

from .jit import kernel, leaf

#: Two bilinear resizings in a row mix at most this many neighbours along an axis.
TAPS = 3


@leaf
def _span_above(line: np.ndarray, thr: float) -> tuple[int, int]:
    """The start and stop of the values that reach ``thr``. The stop is 0 if none does."""
    count = 0
    for i in range(len(line)):
        count += line[i] >= thr
    if count == 0:
        return len(line), 0
    start, stop = 0, len(line)
    while not line[start] >= thr:
        start += 1
    while not line[stop - 1] >= thr:
        stop -= 1
    return start, stop


@leaf
def _upsample_row(
    line: np.ndarray, firsts: np.ndarray, weights: np.ndarray, upsampled: np.ndarray
) -> None:
    last = np.uint64(len(line) - 1)
    for x in range(len(upsampled)):
        at, total = np.uint64(firsts[x]), np.float32(0)
        for tap in range(TAPS):
            total += weights[x, tap] * line[min(at + np.uint64(tap), last)]
        upsampled[x] = total


@leaf
def _threshold_row(lines: tuple, weights: np.ndarray, thr: float, pixels: np.ndarray) -> None:
    (above, middle, below), a, b, c = lines, weights[0], weights[1], weights[2]
    for x in range(len(pixels)):
        pixels[x] = a * above[x] + b * middle[x] + c * below[x] >= thr


@kernel
def draw_masks(
    logits: np.ndarray,
    tops: np.ndarray,
    row_weights: np.ndarray,
    lefts: np.ndarray,
    column_weights: np.ndarray,
    threshold: float,
    masks: np.ndarray,
) -> None:
    """Set the pixels of the zeroed ``masks`` whose upsampled ``logits`` reach the threshold.

    Row ``y`` of a mask is the sum of ``TAPS`` rows of logits from ``tops[y]`` on, weighted by
    ``row_weights[y]``, and likewise for columns. ``tops`` and ``lefts`` are non-decreasing.
    """
    (count, height, width), thr = logits.shape, np.float32(threshold)
    before = np.zeros(width + 1, np.int64)  # how many of a mask's columns start before each logit
    for x in range(len(lefts)):
        before[lefts[x] + 1] += 1
    for column in range(width):
        before[column + 1] += before[column]
    spans, upsampled = np.empty((height, 2), np.int64), np.empty((height, len(lefts)), np.float32)
    for mask in range(count):
        start, stop = width, 0
        for row in range(height):
            spans[row, 0], spans[row, 1] = _span_above(logits[mask, row], thr)
            start, stop = min(start, spans[row, 0]), max(stop, spans[row, 1])
        left, right, next_row = before[max(start - TAPS + 1, 0)], before[stop], 0
        for y in range(len(tops)):
            top = tops[y]
            middle, bottom = min(top + 1, height - 1), min(top + 2, height - 1)
            if spans[top, 1] == spans[middle, 1] == spans[bottom, 1] == 0:
                continue
            for row in range(max(top, next_row), bottom + 1):
                target = upsampled[row, left:right]
                _upsample_row(
                    logits[mask, row], lefts[left:right], column_weights[left:right], target
                )
            next_row = bottom + 1
            lines = (
                upsampled[top, left:right],
                upsampled[middle, left:right],
                upsampled[bottom, left:right],
            )
            _threshold_row(lines, row_weights[y], thr, masks[mask, y, left:right])
