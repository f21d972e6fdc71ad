"""One pass over a level's class logits that finds a superset of the selected candidates.

Logits are compared with a threshold in their original layout and dtype. Once ``limit`` candidates
are collected, it becomes a running top-k threshold. Every threshold is lowered by a margin for
rounding, so the result is a slight superset, which ``select.trim`` filters with the exact scores.
"""

from __future__ import annotations

import numpy as np

from .jit import helper, kernel, leaf
from .logit_thresholds import (
    TINY,
    Rule,
    activated,
    fused_score,
    logit_threshold,
    rounding_margin,
    scan_thresholds,
)
from .maps import Map, best_classes, factor_at, fast_divmod, gather, last_vector_start, map_at, read
from .simd import LANES, at_least_mask, lowest_bit, value_at
from .sorting import arange, kth_largest, sort_by

_SATURATED = 17.5  # from here on a float32 sigmoid is exactly 1


@leaf
def _fill_masks(cls: Map, factors: Map, thr: float, masks: np.ndarray) -> None:
    """Set a bit mask of the values to compare for each chunk of ``LANES`` values of a row.

    It excludes the values past the row's end, and priors whose factor is below ``thr``.
    """
    length = cls.cells if cls.channels_first else cls.size
    for anchor in range(len(masks)):
        for chunk in range(masks.shape[1]):
            size = min(LANES, length - chunk * LANES)
            mask = -1 if size == LANES else (1 << size) - 1
            if cls.channels_first and factors.size and thr > -np.inf:
                for bit in range(size):
                    mask ^= np.int64(factor_at(factors, chunk * LANES + bit, anchor) < thr) << bit
            masks[anchor, chunk] = mask


@leaf
def _next_hits(
    cls: Map, start: int, masks: np.ndarray, anchor: int, first: int, thr: float
) -> tuple[int, int]:
    """The next chunk of a row, from ``first`` on, that may reach ``thr``, and its bit mask."""
    last_start = last_vector_start(cls)
    for chunk in range(first, masks.shape[1]):
        mask, at = masks[anchor, np.uint64(chunk)], start + chunk * LANES
        if mask and at <= last_start:
            mask &= at_least_mask(cls.raw, at, cls.dtype, thr)
        if mask:
            return chunk, mask
    return 0, 0


@leaf
def _collect(
    cls: Map,
    factors: Map,
    rule: Rule,
    cutoff: float,
    masks: np.ndarray,
    slots: np.ndarray,
    keys: np.ndarray,
    state: np.ndarray,
) -> bool:
    """Append candidates until the map ends (returns true) or the buffer is full (false).

    A slot is ``prior * classes + label``, and a row is a run of contiguous values. ``state`` holds
    the row and the chunk to resume from, the number of candidates and the number of NaNs.
    """
    cls_thr, factor_thr, fused_thr = scan_thresholds(rule, cutoff, rounding_margin(rule))
    # Only a candidate that certainly passes every threshold may displace another from the top-k,
    # unless the threshold tests the ranked score. The others get an infinite key and are kept.
    upper_margin = 2 - rounding_margin(rule)
    certain_cls = (
        logit_threshold(rule.cls_thr, 1.0, rule, upper_margin) if rule.rank_fused else -np.inf
    )
    certain_factor = logit_threshold(rule.factor_thr, 1.0, rule, upper_margin)
    certain_fused = -1.0 if rule.rank_fused else max(rule.fused_thr * upper_margin, TINY)
    needs_fused = rule.rank_fused or rule.fused_thr >= 0
    # A sigmoid is below exp(min(x, 0)), which rules out most logits without an exponential.
    log_thr = np.log(fused_thr) if fused_thr > 0 and not rule.activated else -np.inf
    per_anchor = cls.size if cls.channels_first else cls.cells
    first_chunk, count, thr = state[1], state[2], np.float32(cls_thr)
    for row in range(state[0], cls.anchors * per_anchor):
        if cls.channels_first:
            (anchor, label), cell = fast_divmod(row, cls.size), 0
            start = (anchor * cls.width + cls.first + label) * cls.cells
        else:
            (cell, anchor), label = fast_divmod(row, cls.anchors), 0
            start = row * cls.width + cls.first
            if factor_at(factors, cell, anchor) < factor_thr:
                first_chunk = masks.shape[1]
        chunk = first_chunk - 1
        while True:
            chunk, mask = _next_hits(cls, start, masks, anchor, chunk + 1, thr)
            if not mask:
                break
            if count + LANES > len(slots):
                state[0], state[1], state[2] = row, chunk, count
                return False
            while mask:
                bit = lowest_bit(mask)
                mask &= mask - 1
                if cls.channels_first:
                    cell = chunk * LANES + bit
                else:
                    label = chunk * LANES + bit
                value = value_at(cls.raw, start + chunk * LANES + bit, cls.dtype)
                factor = factor_at(factors, cell, anchor)
                if value < thr or factor < factor_thr:
                    continue
                if value != value or factor != factor:
                    state[3] += 1
                    continue
                if rule.a * min(value, 0.0) + rule.b * min(factor, 0.0) < log_thr:
                    continue
                fused = fused_score(value, factor, rule) if needs_fused else np.inf
                if fused < fused_thr:
                    continue
                if value < certain_cls or factor < certain_factor or fused < certain_fused:
                    keys[count] = np.inf
                elif rule.rank_fused:
                    keys[count] = fused
                else:
                    keys[count] = min(value, 1e38 if rule.activated else _SATURATED)
                slots[count] = (cell * cls.anchors + anchor) * cls.size + label
                count += 1
        first_chunk = 0
    state[2] = count
    return True


@helper
def _prune(rule: Rule, slots: np.ndarray, keys: np.ndarray, count: int) -> tuple[int, float]:
    """Drop the candidates outside the top-k. Return the new count and the top-k threshold."""
    scratch, k = np.empty(count, np.float64), rule.limit
    for i in range(count):
        scratch[i] = keys[i]
        k += keys[i] == np.inf
    if k >= count:
        return count, -1.0
    kth = kth_largest(scratch, count, k)
    cutoff = kth if rule.rank_fused else activated(np.float32(kth), rule)
    margin = rounding_margin(rule)
    min_key = cutoff * margin if rule.rank_fused else logit_threshold(cutoff, 1.0, rule, margin)
    if cutoff < TINY:
        cutoff, min_key = -1.0, -np.inf
    # Ties go to the lowest slots. Dropping the rest keeps a constant map from filling memory.
    ties, last_slot = 0, np.inf
    for i in range(count):
        scratch[ties] = -slots[i]
        ties += keys[i] == kth
    if ties > rule.limit:
        last_slot = -kth_largest(scratch, ties, rule.limit)
    kept = 0
    for i in range(count):
        slots[kept], keys[kept] = slots[i], keys[i]
        kept += (keys[i] >= min_key) & ((keys[i] != kth) | (slots[i] <= last_slot))
    return kept, cutoff


@helper
def _resized(array: np.ndarray, size: int) -> np.ndarray:
    larger = np.empty(size, array.dtype)
    for i in range(len(array)):
        larger[i] = array[i]
    return larger


@helper
def _scan_level(cls: Map, factors: Map, rule: Rule, max_count: int) -> tuple[np.ndarray, int]:
    """The slots of a level's candidates, and the number of NaNs."""
    masks = np.empty(
        (cls.anchors, -(-(cls.cells if cls.channels_first else cls.size) // LANES)), np.int64
    )
    _fill_masks(cls, factors, scan_thresholds(rule, -1.0, rounding_margin(rule))[1], masks)
    size = 2 * min(rule.limit, 2048) + 4 * LANES
    slots, keys = np.empty(size, np.int64), np.empty(size, np.float64)
    state, cutoff, done = np.zeros(4, np.int64), -1.0, rule.limit == 0
    while not done and state[2] <= max_count:
        done = _collect(cls, factors, rule, cutoff, masks, slots, keys, state)
        if state[2] > rule.limit:
            state[2], new_cutoff = _prune(rule, slots, keys, state[2])
            cutoff = max(cutoff, new_cutoff)
        if not done and 3 * (state[2] + LANES) > 2 * len(slots):
            slots, keys = _resized(slots, 2 * len(slots)), _resized(keys, 2 * len(slots))
    return slots[: state[2]], state[3]


@helper
def _slots_of_priors(
    priors: np.ndarray, labels: np.ndarray, cls: Map, factors: Map, rule: Rule, max_count: int
) -> np.ndarray:
    """The slots of these priors: the best class from ``labels``, or all classes that may pass."""
    cls_thr, _, fused_thr = scan_thresholds(rule, -1.0, rounding_margin(rule))
    size = min(
        len(priors) * (cls.size if rule.all_classes else 1), max(max_count, 0) + cls.size + 1
    )
    slots, count = np.empty(size, np.int64), 0
    for index in sort_by(priors, arange(len(priors))):  # neighbours share cache lines
        prior = priors[index]
        cell, anchor = fast_divmod(prior, cls.anchors)
        if count > max_count:
            break
        if not rule.all_classes:
            slots[count] = prior * cls.size + labels[anchor * cls.cells + cell]
            count += 1
            continue
        thr = cls_thr
        if fused_thr > 0 and rule.b:
            factor_term = activated(factor_at(factors, cell, anchor), rule) ** rule.b
            thr = max(
                thr,
                logit_threshold(
                    min(fused_thr / factor_term, 1.0), rule.a, rule, rounding_margin(rule)
                ),
            )
        for label in range(cls.size):
            slots[count] = prior * cls.size + label
            count += read(cls, cell, anchor, label) >= thr
    return slots[:count]


@kernel
def scan_image(
    layouts: np.ndarray,
    addresses: np.ndarray,
    image: int,
    rule_fields: tuple,
    max_count: int,
    pad: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Scan all levels of one image.

    Args:
        layouts: (3 * levels, 9) a row for each class map, then each box map, then each factor map:
            the integer fields of a ``Map``, the bytes of one image, and the bytes of the batch.
        addresses: (3 * levels,) the maps' data pointers. Wrapping each map in an array would take
            as long as scanning it.
        image: The index in the batch.
        rule_fields: A ``Rule`` as a plain tuple.
        max_count: The maximum number of candidates.
        pad: ``values`` is padded to a multiple of this length.

    Returns:
        ``places``, ``values`` and ``preds`` for ``Selected.from_scan``, and the number of skipped
        NaNs, which is -1 if there are more than ``max_count`` candidates.
    """
    rule = Rule(*rule_fields)
    levels = len(layouts) // 3
    slots, starts, nan_count = np.empty(4096, np.int64), np.zeros(levels + 1, np.int64), 0
    for level in range(levels):
        cls = map_at(layouts, addresses, level, image)
        factors = map_at(layouts, addresses, 2 * levels + level, image)
        start, ranked, has_nans = starts[level], cls, False
        if rule.rank_priors:
            factor_thr = scan_thresholds(rule, -1.0, rounding_margin(rule))[1]
            ranked, labels, has_nans = best_classes(cls, factors, factor_thr)
        level_slots, skipped = _scan_level(ranked, factors, rule, max_count - start)
        if rule.rank_priors:
            level_slots = _slots_of_priors(
                level_slots, labels, cls, factors, rule, max_count - start
            )
        if start + len(level_slots) > len(slots):
            slots = _resized(slots[:start], 2 * start + len(level_slots))
        for i in range(len(level_slots)):
            slots[start + i] = level_slots[i]
        starts[level + 1], nan_count = start + len(level_slots), nan_count + skipped + has_nans
    if starts[levels] > max_count:
        starts, nan_count = np.zeros(levels + 1, np.int64), -1
    count = starts[levels]
    places, rows = np.empty((count, 3), np.int64), np.empty((count, layouts[levels, 6]), np.float32)
    values = np.zeros((2, count + -count % pad), np.float32)
    for level in range(levels):
        start, stop = starts[level], starts[level + 1]
        for i in range(start, stop):
            places[i, 0] = level
        gather(
            map_at(layouts, addresses, level, image),
            map_at(layouts, addresses, 2 * levels + level, image),
            map_at(layouts, addresses, levels + level, image),
            slots[start:stop],
            places[start:stop],
            values[:, start:stop],
            rows[start:stop],
        )
    return places, values, rows, nan_count
