"""A packed R-tree that finds the boxes of one group that overlap a query box.

Boxes are sorted by group and then along a Z-order curve, and packed into blocks of ``FANOUT``
slots. A slot of a leaf block holds one box; any other slot holds the bounding box of a whole block.
Blocks are numbered as in a heap, so slot ``s`` bounds block ``s + 1``. A box's index in the sorted
order is its *position*. One vector instruction tests a block, and one huge box widens only its
ancestors. Searches skip inactive boxes, and blocks that have no active box.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .jit import helper, leaf
from .overlap import Box, box_at
from .simd import FANOUT, lowest_bit, overlap_mask
from .sorting import arange, kth_largest, sort_by

_SAMPLES = 48


class Tree(NamedTuple):
    base: int  # the slot of position 0
    order: np.ndarray  # position -> index of the box
    positions: np.ndarray  # index of the box -> position
    spans: np.ndarray  # position -> first and last position of its group
    corners: np.ndarray  # for each block: FANOUT values each of x1, y1, x2 and y2
    active: np.ndarray  # for each block: one bit per slot
    hits: np.ndarray  # the work list of `search`
    budget: np.ndarray  # one number: how many more slots searches may visit


@helper
def build(boxes: np.ndarray, groups: np.ndarray, budget: np.ndarray, searches: int) -> Tree:
    """Index one or more float32 boxes for about ``searches`` queries. All start inactive."""
    count = len(boxes)
    order = sort_by(groups, arange(count))
    run = max_group_size = 1
    for position in range(1, count):
        run = run + 1 if groups[order[position]] == groups[order[position - 1]] else 1
        max_group_size = max(max_group_size, run)
    # Without the curve a search reads its whole group, which is cheaper for few or small ones.
    if min(searches, max_group_size) * max_group_size > 64 * count:
        order = sort_by(groups, sort_by(_z_order_codes(boxes), arange(count)))
    base, capacity = 0, FANOUT
    while capacity < count:
        base, capacity = (base + 1) * FANOUT, capacity * FANOUT
    blocks = (base + count + FANOUT - 1) // FANOUT
    tree = Tree(
        base,
        order,
        np.empty(count, np.int64),
        np.empty((count, 2), np.int32),
        np.empty(blocks * 4 * FANOUT, np.float32),
        np.zeros(blocks, np.int64),
        np.empty(count + count // (FANOUT - 1) + 2 * FANOUT, np.int64),
        budget,
    )
    _fill(tree, boxes, groups)
    return tree


@leaf
def _fill(tree: Tree, boxes: np.ndarray, groups: np.ndarray) -> None:
    count, first = len(boxes), 0
    for position in range(count):
        index = tree.order[position]
        tree.positions[index] = position
        _store(tree.corners, tree.base + position, box_at(boxes, index))
        if position + 1 == count or groups[tree.order[position + 1]] != groups[index]:
            for member in range(first, position + 1):
                tree.spans[member, 0], tree.spans[member, 1] = first, position
            first = position + 1
    base = tree.base
    while base:
        for start in range(base, base + count, FANOUT):
            bounds = box_in(tree.corners, start)
            for slot in range(start + 1, min(start + FANOUT, base + count)):
                bounds = _union(bounds, box_in(tree.corners, slot))
            _store(tree.corners, parent(start), bounds)
        base, count = parent(base), (count + FANOUT - 1) // FANOUT


@helper
def _z_order_codes(boxes: np.ndarray) -> np.ndarray:
    """The Z-order (Morton) code of each box's centre."""
    count = len(boxes)
    cells = 256.0 if count <= 16384 else 4096.0
    codes, sample = np.zeros(count, np.int64), np.empty(_SAMPLES, np.float64)
    for axis in range(2):
        # The range comes from inner quantiles of a sample, so that a few outliers cannot put all
        # other boxes into one cell.
        low = _sample_quantile(boxes, axis, sample, _SAMPLES - 2)
        width = _sample_quantile(boxes, axis, sample, 3) - low
        low, scale = low - 0.25 * width, cells / (1.5 * width + 1e-30)
        for i in range(count):
            centre = np.float64(boxes[i, axis]) + boxes[i, axis + 2]
            cell = np.int64(min(max((centre - low) * scale, 0.0), cells - 1))
            cell = (cell | cell << 8) & 0x00FF00FF
            cell = (cell | cell << 4) & 0x0F0F0F0F
            cell = (cell | cell << 2) & 0x33333333
            codes[i] |= ((cell | cell << 1) & 0x55555555) << axis
    return codes


@leaf
def _sample_quantile(boxes: np.ndarray, axis: int, sample: np.ndarray, k: int) -> float:
    for i in range(_SAMPLES):
        row = i * len(boxes) // _SAMPLES
        sample[i] = np.float64(boxes[row, axis]) + boxes[row, axis + 2]
    return kth_largest(sample, len(sample), k)


@leaf
def parent(slot: int) -> int:
    """The slot that bounds this one's block, or -1 above the root."""
    return (slot >> 4) - 1


@leaf
def _corner_index(slot: int) -> int:
    return (slot >> 4) * 4 * FANOUT + (slot & 15)


@leaf
def box_in(corners: np.ndarray, slot: int) -> Box:
    at = _corner_index(slot)
    return corners[at], corners[at + FANOUT], corners[at + 2 * FANOUT], corners[at + 3 * FANOUT]


@leaf
def _store(corners: np.ndarray, slot: int, box: Box) -> None:
    at = _corner_index(slot)
    corners[at], corners[at + FANOUT], corners[at + 2 * FANOUT], corners[at + 3 * FANOUT] = box


@leaf
def _union(a: Box, b: Box) -> Box:
    return min(a[0], b[0]), min(a[1], b[1]), max(a[2], b[2]), max(a[3], b[3])


@leaf
def move(tree: Tree, position: int, box: Box) -> None:
    """Replace the box at ``position``, and enlarge its ancestors to contain it."""
    slot = tree.base + position
    _store(tree.corners, slot, box)
    while slot >= FANOUT:
        slot = parent(slot)
        _store(tree.corners, slot, _union(box, box_in(tree.corners, slot)))


@leaf
def activate(tree: Tree, position: int) -> None:
    slot = tree.base + position
    while slot >= 0 and not tree.active[slot >> 4] >> (slot & 15) & 1:
        tree.active[slot >> 4] |= 1 << (slot & 15)
        slot = parent(slot)


@leaf
def activate_all(tree: Tree) -> None:
    base, count = tree.base, len(tree.order)
    while base >= 0:
        for start in range(0, count, FANOUT):
            tree.active[(base + start) >> 4] = (1 << min(count - start, FANOUT)) - 1
        base, count = parent(base), (count + FANOUT - 1) // FANOUT


@leaf
def deactivate(tree: Tree, position: int) -> None:
    slot = tree.base + position
    while slot >= 0:
        tree.active[slot >> 4] &= ~(1 << (slot & 15))
        if tree.active[slot >> 4]:
            return
        slot = parent(slot)


@leaf
def search(tree: Tree, position: int, box: Box, offset: float, area: float) -> tuple[int, int]:
    """Find the active boxes in the group of ``position`` that intersect ``box`` by over ``area``.

    Returns ``start`` and ``stop``: their positions, ascending, are ``tree.hits[start:stop]``. Once
    the budget is used up nothing is found, and the kernel's caller raises an error.
    """
    if tree.budget[0] < 0:
        return 0, 0
    first, last = np.int64(tree.spans[position, 0]), np.int64(tree.spans[position, 1])
    base, shift = tree.base, 0
    while first >> (shift + 4) != last >> (shift + 4):  # go up to the group's common block
        base, shift = parent(base), shift + 4
    hits = tree.hits
    hits[0] = (base + (first >> shift)) >> 4
    start, stop = 0, 1
    while shift >= 0:
        low, high = base + (first >> shift), base + (last >> shift)
        to_result = 1 if shift else -base  # from a slot to the block below, or to its position
        end = stop
        for i in range(start, stop):
            block = hits[i]
            slot = block * FANOUT
            mask = tree.active[block] & overlap_mask(tree.corners, slot * 4, box, offset, area)
            mask &= (-1 << max(low - slot, 0)) & ((2 << min(high - slot, 15)) - 1)
            while mask:
                hits[end] = slot + lowest_bit(mask) + to_result
                end += 1
                mask &= mask - 1
        start, stop = stop, end
        base, shift = (base + 1) * FANOUT, shift - 4
    tree.budget[0] -= stop
    return start, stop
