"""Enlarging maps of logits and comparing them with a bar, only where a pixel can reach it.

An enlarged pixel is a weighted mean of neighbouring logits, so it reaches the bar only if one of
them does.
"""

from __future__ import annotations

import numpy as np

from .jit import kernel, leaf

#: Two bilinear resizings in a row mix at most this many neighbours along an axis.
TAPS = 3


@leaf
def _reached(line: np.ndarray, bar: float) -> tuple[int, int]:
    """The first index at which a value reaches the bar, and the one behind the last."""
    count = 0
    for i in range(len(line)):
        count += line[i] >= bar
    if count == 0:
        return len(line), 0
    start, stop = 0, len(line)
    while not line[start] >= bar:
        start += 1
    while not line[stop - 1] >= bar:
        stop -= 1
    return start, stop


@leaf
def _widen(line: np.ndarray, firsts: np.ndarray, weights: np.ndarray, wide: np.ndarray) -> None:
    last = np.uint64(len(line) - 1)
    for x in range(len(wide)):
        at, total = np.uint64(firsts[x]), np.float32(0)
        for tap in range(TAPS):
            total += weights[x, tap] * line[min(at + np.uint64(tap), last)]
        wide[x] = total


@leaf
def _compare(lines: tuple, weights: np.ndarray, bar: float, pixels: np.ndarray) -> None:
    (above, middle, below), a, b, c = lines, weights[0], weights[1], weights[2]
    for x in range(len(pixels)):
        pixels[x] = a * above[x] + b * middle[x] + c * below[x] >= bar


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
    """Set the pixels of the blank ``masks`` whose enlarged ``logits`` reach the threshold.

    Row ``y`` of a mask mixes ``TAPS`` rows of logits from ``tops[y]`` on by ``row_weights[y]``, and
    a column likewise. ``tops`` and ``lefts`` never fall.
    """
    (count, height, width), bar = logits.shape, np.float32(threshold)
    before = np.zeros(width + 1, np.int64)  # how many of a mask's columns start before each logit
    for x in range(len(lefts)):
        before[lefts[x] + 1] += 1
    for column in range(width):
        before[column + 1] += before[column]
    spans, wide = np.empty((height, 2), np.int64), np.empty((height, len(lefts)), np.float32)
    for mask in range(count):
        start, stop = width, 0
        for row in range(height):
            spans[row, 0], spans[row, 1] = _reached(logits[mask, row], bar)
            start, stop = min(start, spans[row, 0]), max(stop, spans[row, 1])
        left, right, widened = before[max(start - TAPS + 1, 0)], before[stop], 0
        for y in range(len(tops)):
            top = tops[y]
            middle, bottom = min(top + 1, height - 1), min(top + 2, height - 1)
            if spans[top, 1] == spans[middle, 1] == spans[bottom, 1] == 0:
                continue
            for row in range(max(top, widened), bottom + 1):
                own = wide[row, left:right]
                _widen(logits[mask, row], lefts[left:right], column_weights[left:right], own)
            widened = bottom + 1
            lines = wide[top, left:right], wide[middle, left:right], wide[bottom, left:right]
            _compare(lines, row_weights[y], bar, masks[mask, y, left:right])
