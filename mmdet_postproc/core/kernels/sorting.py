"""Radix sort and quickselect. numba's sorts are slower and take seconds to compile."""

from __future__ import annotations

import numpy as np

from .jit import helper, leaf
from .simd import float_bits


@leaf
def score_rank(score: float) -> int:
    """An integer in the range of int32 with the same ordering as the float32 ``score``."""
    bits = float_bits(score)
    return bits if bits >= 0 else -(bits & 0x7FFFFFFF)


@helper
def arange(count: int) -> np.ndarray:
    """The int64 indices from 0 to ``count - 1``."""
    order = np.empty(count, np.int64)
    for i in range(count):
        order[i] = i
    return order


@helper
def sort_by(keys: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Sort the indices ``order`` by ascending ``keys[index]``, stably and in place."""
    count = len(order)
    lowest = highest = keys[order[0]] if count else 0
    for index in order:
        lowest, highest = min(lowest, keys[np.uint64(index)]), max(highest, keys[np.uint64(index)])
    bits = 64 if highest - lowest < 0 else _bit_length(highest - lowest)
    digit = 8 if count < 1024 else 11
    packed, scratch = np.empty(count, np.int64), np.empty(count, np.int64)
    starts = np.empty(1 << digit, np.int32)
    # Each int64 packs an index in its low half and 32 bits of its key in its high half.
    for sorted_bits in range(0, bits, 32):
        for i in range(count):
            packed[i] = (keys[np.uint64(order[i])] - lowest) >> sorted_bits << 32 | order[i]
        key_bits = min(bits - sorted_bits, 32)
        passes = (key_bits + digit - 1) // digit
        width = (key_bits + passes - 1) // passes
        for shift in range(32, 32 + key_bits, width):
            _sort_by_digit(packed, scratch, starts, shift, (1 << min(width, 64 - shift)) - 1)
            packed, scratch = scratch, packed
        for i in range(count):
            order[i] = packed[i] & 0xFFFFFFFF
    return order


@leaf
def _bit_length(value: int) -> int:
    bits = 0
    while value >> bits:
        bits += 1
    return bits


@leaf
def _sort_by_digit(
    source: np.ndarray, target: np.ndarray, starts: np.ndarray, shift: int, mask: int
) -> None:
    """One counting-sort pass of the radix sort."""
    for digit in range(mask + 1):
        starts[digit] = 0
    for item in source:
        starts[np.uint64(item >> shift & mask)] += 1
    total = 0
    for digit in range(mask + 1):
        starts[digit], total = total, total + starts[digit]
    for item in source:
        at = np.uint64(item >> shift & mask)
        target[np.uint64(starts[at])] = item
        starts[at] += 1


@helper
def sort_by_score(scores: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Like ``sort_by``, by descending float32 score."""
    keys = np.empty(len(scores), np.int64)
    for i in range(len(scores)):
        keys[i] = -score_rank(scores[i])
    return sort_by(keys, order)


@leaf
def kth_largest(values: np.ndarray, count: int, k: int) -> float:
    """The k-th largest of ``values[:count]``, counting from 1. Overwrites ``values``.

    Each round drops its pivot, so this terminates even with NaNs or with k above ``count``. The
    result is then minus infinity.
    """
    state = count
    while count > 0:
        state = (state * 1103515245 + 12345) & 0x7FFFFFFF  # pseudo-random pivots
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
    return -np.inf
