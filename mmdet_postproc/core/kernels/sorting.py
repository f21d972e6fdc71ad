"""Sorting and selection in linear time. numba's own sorts are slower and take seconds to compile."""

from __future__ import annotations

import numpy as np

from .jit import helper, leaf
from .simd import float_bits


@leaf
def score_rank(score: float) -> int:
    """An integer in the range of int32 that orders as the float32 ``score`` does."""
    bits = float_bits(score)
    return bits if bits >= 0 else -(bits & 0x7FFFFFFF)


@helper
def counting(count: int) -> np.ndarray:
    order = np.empty(count, np.int64)
    for i in range(count):
        order[i] = i
    return order


@helper
def sort_by(keys: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Reorder the indices ``order`` by rising ``keys[index]``, stably. Consumes ``order``."""
    lowest = keys[order[0]] if len(order) else 0
    for index in order:
        lowest = min(lowest, keys[index])
    used_bits = 0
    for index in order:
        used_bits |= keys[index] - lowest
    spare, starts = np.empty(len(order), np.int64), np.empty(256, np.int64)
    for shift in range(0, 64, 8):
        if (used_bits >> shift) & 255:
            _sort_by_byte(keys, lowest, shift, order, spare, starts)
            order, spare = spare, order
    return order


@leaf
def _sort_by_byte(
    keys: np.ndarray,
    lowest: int,
    shift: int,
    source: np.ndarray,
    target: np.ndarray,
    starts: np.ndarray,
) -> None:
    for byte in range(256):
        starts[byte] = 0
    for index in source:
        starts[((keys[np.uint64(index)] - lowest) >> shift) & 255] += 1
    total = 0
    for byte in range(256):
        starts[byte], total = total, total + starts[byte]
    for index in source:
        byte = ((keys[np.uint64(index)] - lowest) >> shift) & 255
        target[np.uint64(starts[byte])] = index
        starts[byte] += 1


@helper
def sort_by_score(scores: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Like ``sort_by``, by falling float32 score."""
    keys = np.empty(len(scores), np.int64)
    for i in range(len(scores)):
        keys[i] = -score_rank(scores[i])
    return sort_by(keys, order)


@leaf
def kth_largest(values: np.ndarray, count: int, k: int) -> float:
    """The k-th largest of ``values[:count]``, from k = 1. Scrambles ``values``."""
    state = count
    while True:
        state = (state * 1103515245 + 12345) & 0x7FFFFFFF  # pivots that no input order defeats
        pivot = values[(state >> 4) % count]
        above = equal = 0
        for i in range(count):
            above += values[i] > pivot
            equal += values[i] == pivot
        if above < k <= above + equal:
            return pivot
        sign = 1.0 if k <= above else -1.0
        if k > above:
            k -= above + equal
        kept = 0
        for i in range(count):
            value = values[i]
            values[np.uint64(kept)] = value
            kept += sign * value > sign * pivot
        count = kept
