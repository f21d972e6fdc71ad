"""Reading a head's output maps in place, in their original layout and dtype."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numba import carray

from .jit import helper, leaf
from .simd import FLOAT32, LANES, at_least_mask, bytes_at, lowest_bit, update_max, value_at


class Map(NamedTuple):
    """One image's part of an output map: channels ``first`` to ``first + size`` of each prior."""

    raw: np.ndarray  # its bytes
    dtype: int  # simd.FLOAT32, FLOAT16 or BFLOAT16
    channels_first: bool  # NCHW, as opposed to NHWC
    cells: int  # height * width
    anchors: int  # priors in a cell
    width: int  # channels of a prior
    first: int
    size: int


@helper
def map_at(layouts: np.ndarray, addresses: np.ndarray, row: int, image: int) -> Map:
    """The map that row ``row`` of ``layouts`` describes, for one image."""
    # Slice the whole tensor, so that a bounds check also catches an image index out of range.
    length = layouts[row, 7]
    raw = carray(bytes_at(addresses[row]), layouts[row, 8])[image * length : (image + 1) * length]
    dtype, channels_first, cells, anchors = (
        layouts[row, 0],
        layouts[row, 1],
        layouts[row, 2],
        layouts[row, 3],
    )
    return Map(
        raw,
        dtype,
        channels_first != 0,
        cells,
        anchors,
        layouts[row, 4],
        layouts[row, 5],
        layouts[row, 6],
    )


@leaf
def fast_divmod(number: int, divisor: int) -> tuple[int, int]:
    """``divmod`` for non-negative numbers, without the cost of Python's sign rules."""
    quotient = np.int64(np.uint64(number) // np.uint64(divisor))
    return quotient, number - quotient * divisor


@leaf
def _index(source: Map, cell: int, anchor: int, channel: int) -> int:
    channel += anchor * source.width + source.first
    if source.channels_first:
        return channel * source.cells + cell
    return cell * source.anchors * source.width + channel


@leaf
def read(source: Map, cell: int, anchor: int, channel: int) -> float:
    return value_at(source.raw, _index(source, cell, anchor, channel), source.dtype)


@leaf
def factor_at(factors: Map, cell: int, anchor: int) -> float:
    """A prior's raw score factor, or infinity if the head has none."""
    return read(factors, cell, anchor, 0) if factors.size else np.float32(np.inf)


@leaf
def last_vector_start(source: Map) -> int:
    """The last index from which ``LANES`` values can be read at once."""
    return (len(source.raw) >> (2 if source.dtype == FLOAT32 else 1)) - LANES


@leaf
def _best_class(cls: Map, cell: int, anchor: int, classes: int) -> tuple[float, int, bool]:
    """The maximum over one prior's classes, its label, and whether there is a NaN.

    If the classes are contiguous, a vector comparison skips those below the running maximum.
    """
    top, top_label, has_nan = read(cls, cell, anchor, 0), 0, False
    for start in range(0, classes, LANES):
        at, size = _index(cls, cell, anchor, start), min(LANES, classes - start)
        can_skip = not cls.channels_first and at <= last_vector_start(cls)
        mask = -1 if size == LANES else (1 << size) - 1
        while True:
            if can_skip:
                mask &= at_least_mask(cls.raw, at, cls.dtype, top)
            if not mask:
                break
            label = start + lowest_bit(mask)
            mask &= mask - 1
            value = read(cls, cell, anchor, label)
            has_nan |= value != value
            if value > top or top != top:
                top, top_label = value, label
    return top, top_label, has_nan


@helper
def best_classes(cls: Map, factors: Map, factor_thr: float) -> tuple[Map, np.ndarray, bool]:
    """The maximum over the classes of each prior, ignoring NaNs.

    Returns a one-channel map of the maxima, their labels (indexed by anchor, then cell; the first
    label wins a tie), and whether there was a NaN. The result is arbitrary for a prior whose factor
    is below ``factor_thr``.
    """
    size = cls.anchors * cls.cells
    best, labels, nans = np.full(size, np.nan, np.float32), np.zeros(size, np.int32), 0
    for anchor in range(cls.anchors):
        first, vectorise = anchor * cls.cells, cls.channels_first and cls.cells >= LANES
        for label in range(cls.size if vectorise else 0):
            row = _index(cls, 0, anchor, label)
            for start in range(0, cls.cells, LANES):
                cell = min(start, cls.cells - LANES)  # the last vector overlaps the one before
                nans |= update_max(
                    cls.raw, row + cell, cls.dtype, label, best, labels, first + cell
                )
        for cell in range(0 if vectorise else cls.cells):
            classes = 0 if factor_at(factors, cell, anchor) < factor_thr else cls.size
            top, label, has_nan = _best_class(cls, cell, anchor, classes)
            best[first + cell], labels[first + cell], nans = top, label, nans | has_nan
    return (
        Map(best.view(np.uint8), FLOAT32, True, cls.cells, cls.anchors, 1, 0, 1),
        labels,
        nans != 0,
    )


@leaf
def gather(
    cls: Map,
    factors: Map,
    preds: Map,
    slots: np.ndarray,
    places: np.ndarray,
    values: np.ndarray,
    rows: np.ndarray,
) -> None:
    """Write each slot's prior and label, class value and factor, and box predictions."""
    for i in range(len(slots)):
        prior, label = fast_divmod(slots[i], cls.size)
        cell, anchor = fast_divmod(prior, cls.anchors)
        places[i, 1], places[i, 2] = prior, label
        values[0, i], values[1, i] = (
            read(cls, cell, anchor, label),
            factor_at(factors, cell, anchor),
        )
        at, step = _index(preds, cell, anchor, 0), preds.cells if preds.channels_first else 1
        for channel in range(preds.size):
            rows[i, channel] = value_at(preds.raw, at + channel * step, preds.dtype)
