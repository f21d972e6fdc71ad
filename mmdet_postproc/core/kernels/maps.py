"""Reading a head's output maps in the layout and float type they arrive in."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numba import carray

from .jit import helper, leaf
from .simd import FLOAT32, WORD, bytes_at, keep_larger, lowest_bit, reaching, value_at


class Map(NamedTuple):
    """One image's part of an output map: channels ``first`` to ``first + size`` of each prior."""

    raw: np.ndarray  # its bytes
    kind: int  # simd.FLOAT32, FLOAT16 or BFLOAT16
    planar: bool  # channels first, as opposed to channels last
    cells: int  # height * width
    anchors: int  # priors in a cell
    width: int  # channels of a prior
    first: int
    size: int


@helper
def map_at(layouts: np.ndarray, addresses: np.ndarray, row: int, image: int) -> Map:
    # A slice of the whole tensor, so that a bounds check also sees an image that is not there.
    length = layouts[row, 7]
    raw = carray(bytes_at(addresses[row]), layouts[row, 8])[image * length : (image + 1) * length]
    kind, planar, cells, anchors = (
        layouts[row, 0],
        layouts[row, 1],
        layouts[row, 2],
        layouts[row, 3],
    )
    return Map(
        raw, kind, planar != 0, cells, anchors, layouts[row, 4], layouts[row, 5], layouts[row, 6]
    )


@leaf
def split(number: int, radix: int) -> tuple[int, int]:
    high = np.int64(np.uint64(number) // np.uint64(radix))
    return high, number - high * radix


@leaf
def _index(source: Map, cell: int, anchor: int, channel: int) -> int:
    channel += anchor * source.width + source.first
    if source.planar:
        return channel * source.cells + cell
    return cell * source.anchors * source.width + channel


@leaf
def read(source: Map, cell: int, anchor: int, channel: int) -> float:
    return value_at(source.raw, _index(source, cell, anchor, channel), source.kind)


@leaf
def factor_at(factors: Map, cell: int, anchor: int) -> float:
    return read(factors, cell, anchor, 0) if factors.size else np.float32(np.inf)


@leaf
def last_word(source: Map) -> int:
    """The last index from which ``WORD`` values can be read at once."""
    return (len(source.raw) >> (2 if source.kind == FLOAT32 else 1)) - WORD


@leaf
def _best_class(cls: Map, cell: int, anchor: int, classes: int) -> tuple[float, int, bool]:
    """Of one prior. Where its classes lie side by side, those below the best so far are skipped."""
    top, top_label, has_nan = read(cls, cell, anchor, 0), 0, False
    for start in range(0, classes, WORD):
        at, size = _index(cls, cell, anchor, start), min(WORD, classes - start)
        skips = not cls.planar and at <= last_word(cls)
        mask = -1 if size == WORD else (1 << size) - 1
        while True:
            if skips:
                mask &= reaching(cls.raw, at, cls.kind, top)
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
    """A map of each prior's largest value that is not NaN, the first class with that value (by
    anchor, then cell), and whether there were NaNs. A prior below ``factor_thr`` may get any."""
    size = cls.anchors * cls.cells
    best, labels, nans = np.full(size, np.nan, np.float32), np.zeros(size, np.int32), 0
    for anchor in range(cls.anchors):
        first, whole = anchor * cls.cells, cls.planar and cls.cells >= WORD
        for label in range(cls.size if whole else 0):
            row = _index(cls, 0, anchor, label)
            for start in range(0, cls.cells, WORD):
                cell = min(start, cls.cells - WORD)  # the last word overlaps the one before
                nans |= keep_larger(
                    cls.raw, row + cell, cls.kind, label, best, labels, first + cell
                )
        for cell in range(0 if whole else cls.cells):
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
    for i in range(len(slots)):
        prior, label = split(slots[i], cls.size)
        cell, anchor = split(prior, cls.anchors)
        places[i, 1], places[i, 2] = prior, label
        values[0, i], values[1, i] = (
            read(cls, cell, anchor, label),
            factor_at(factors, cell, anchor),
        )
        at, step = _index(preds, cell, anchor, 0), preds.cells if preds.planar else 1
        for channel in range(preds.size):
            rows[i, channel] = value_at(preds.raw, at + channel * step, preds.kind)
