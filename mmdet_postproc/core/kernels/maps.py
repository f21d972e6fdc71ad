"""Reading a head's output maps in the layout and float type they arrive in."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numba import carray

from .jit import helper, leaf
from .simd import bytes_at, value_at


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
    length = layouts[row, 7]
    raw = carray(bytes_at(addresses[row] + image * length), length)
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
def best_class(cls: Map, cell: int, anchor: int) -> int:
    """The first class with the largest value that is not NaN."""
    label, best = 0, read(cls, cell, anchor, 0)
    for channel in range(1, cls.size):
        value = read(cls, cell, anchor, channel)
        if value > best or best != best:
            label, best = channel, value
    return label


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
