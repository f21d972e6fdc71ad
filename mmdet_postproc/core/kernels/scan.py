"""One pass over a level's class logits that keeps all that selection could choose.

Logits are compared with a threshold in the layout and float type they arrive in, and it rises once
``limit`` candidates are in hand. Every threshold is lowered by a margin for rounding, so the result
is a slight superset, which ``select.trim`` trims with the exact scores.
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
    margin_of,
    scan_thresholds,
)
from .maps import Map, best_classes, factor_at, gather, last_word, map_at, read, split
from .simd import WORD, lowest_bit, reaching, value_at
from .sorting import counting, kth_largest, sort_by

_SATURATED = 17.5  # from here on a float32 sigmoid is exactly 1


@leaf
def _open_words(cls: Map, factors: Map, thr: float, words: np.ndarray) -> None:
    """Mark, for each word of a row of ``_collect``, the values that are worth comparing."""
    length = cls.cells if cls.planar else cls.size
    for anchor in range(len(words)):
        for word in range(words.shape[1]):
            size = min(WORD, length - word * WORD)
            mask = -1 if size == WORD else (1 << size) - 1
            if cls.planar and factors.size and thr > -np.inf:
                for bit in range(size):
                    mask ^= np.int64(factor_at(factors, word * WORD + bit, anchor) < thr) << bit
            words[anchor, word] = mask


@leaf
def _next_hits(
    cls: Map, start: int, words: np.ndarray, anchor: int, first: int, thr: float
) -> tuple[int, int]:
    """The first word of a row, from ``first`` on, with values that may reach ``thr``; and which."""
    last_whole = last_word(cls)
    for word in range(first, words.shape[1]):
        mask, at = words[anchor, np.uint64(word)], start + word * WORD
        if mask and at <= last_whole:
            mask &= reaching(cls.raw, at, cls.kind, thr)
        if mask:
            return word, mask
    return 0, 0


@leaf
def _collect(
    cls: Map,
    factors: Map,
    rule: Rule,
    cutoff: float,
    words: np.ndarray,
    slots: np.ndarray,
    keys: np.ndarray,
    state: np.ndarray,
) -> bool:
    """Append candidates until the map ends (true) or the buffer is full (false).

    A slot is ``prior * classes + label``. ``state`` holds the row and word to go on from, the
    number of candidates and the number of NaNs. A row is a run of consecutive values.
    """
    cls_thr, factor_thr, fused_thr = scan_thresholds(rule, cutoff, margin_of(rule))
    # Only a candidate that surely passes every floor may push another out of the top `limit`,
    # unless the floor tests the score that is ranked.
    above = 2 - margin_of(rule)
    sure_cls = logit_threshold(rule.cls_floor, 1.0, rule, above) if rule.rank_fused else -np.inf
    sure_factor = logit_threshold(rule.factor_floor, 1.0, rule, above)
    sure_fused = -1.0 if rule.rank_fused else max(rule.fused_floor * above, TINY)
    needs_fused = rule.rank_fused or rule.fused_floor >= 0
    # A sigmoid is below exp(min(x, 0)), which rules out most logits without an exponential.
    log_thr = np.log(fused_thr) if fused_thr > 0 and not rule.activated else -np.inf
    per_anchor = cls.size if cls.planar else cls.cells
    first_word, count, thr = state[1], state[2], np.float32(cls_thr)
    for row in range(state[0], cls.anchors * per_anchor):
        if cls.planar:
            (anchor, label), cell = split(row, cls.size), 0
            start = (anchor * cls.width + cls.first + label) * cls.cells
        else:
            (cell, anchor), label = split(row, cls.anchors), 0
            start = row * cls.width + cls.first
            if factor_at(factors, cell, anchor) < factor_thr:
                first_word = words.shape[1]
        word = first_word - 1
        while True:
            word, mask = _next_hits(cls, start, words, anchor, word + 1, thr)
            if not mask:
                break
            if count + WORD > len(slots):
                state[0], state[1], state[2] = row, word, count
                return False
            while mask:
                bit = lowest_bit(mask)
                mask &= mask - 1
                if cls.planar:
                    cell = word * WORD + bit
                else:
                    label = word * WORD + bit
                value = value_at(cls.raw, start + word * WORD + bit, cls.kind)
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
                if value < sure_cls or factor < sure_factor or fused < sure_fused:
                    keys[count] = np.inf
                elif rule.rank_fused:
                    keys[count] = fused
                else:
                    keys[count] = min(value, 1e38 if rule.activated else _SATURATED)
                slots[count] = (cell * cls.anchors + anchor) * cls.size + label
                count += 1
        first_word = 0
    state[2] = count
    return True


@helper
def _prune(rule: Rule, slots: np.ndarray, keys: np.ndarray, count: int) -> tuple[int, float]:
    """Drop what cannot be in the top ``limit``. Return how many stay, and the score to beat."""
    scratch, k = np.empty(count, np.float64), rule.limit
    for i in range(count):
        scratch[i] = keys[i]
        k += keys[i] == np.inf
    if k >= count:
        return count, -1.0
    kth = kth_largest(scratch, count, k)
    cutoff = kth if rule.rank_fused else activated(np.float32(kth), rule)
    margin = margin_of(rule)
    floor = cutoff * margin if rule.rank_fused else logit_threshold(cutoff, 1.0, rule, margin)
    if cutoff < TINY:
        cutoff, floor = -1.0, -np.inf
    # Equal keys are equal scores, where the lowest slots win. A flat map must not fill memory.
    ties, last_slot = 0, np.inf
    for i in range(count):
        scratch[ties] = -slots[i]
        ties += keys[i] == kth
    if ties > rule.limit:
        last_slot = -kth_largest(scratch, ties, rule.limit)
    kept = 0
    for i in range(count):
        slots[kept], keys[kept] = slots[i], keys[i]
        kept += (keys[i] >= floor) & ((keys[i] != kth) | (slots[i] <= last_slot))
    return kept, cutoff


@helper
def _grown(array: np.ndarray, size: int) -> np.ndarray:
    larger = np.empty(size, array.dtype)
    for i in range(len(array)):
        larger[i] = array[i]
    return larger


@helper
def _scan_level(cls: Map, factors: Map, rule: Rule, most: int) -> tuple[np.ndarray, int]:
    """The slots of a level's survivors, and the number of NaNs."""
    words = np.empty((cls.anchors, -(-(cls.cells if cls.planar else cls.size) // WORD)), np.int64)
    _open_words(cls, factors, scan_thresholds(rule, -1.0, margin_of(rule))[1], words)
    size = 2 * min(rule.limit, 2048) + 4 * WORD
    own, keys = np.empty(size, np.int64), np.empty(size, np.float64)
    state, cutoff, done = np.zeros(4, np.int64), -1.0, rule.limit == 0
    while not done and state[2] <= most:
        done = _collect(cls, factors, rule, cutoff, words, own, keys, state)
        if state[2] > rule.limit:
            state[2], reached = _prune(rule, own, keys, state[2])
            cutoff = max(cutoff, reached)
        if not done and 3 * (state[2] + WORD) > 2 * len(own):
            own, keys = _grown(own, 2 * len(own)), _grown(keys, 2 * len(own))
    return own[: state[2]], state[3]


@helper
def _classes_of(
    priors: np.ndarray, labels: np.ndarray, cls: Map, factors: Map, rule: Rule, most: int
) -> np.ndarray:
    """The slots that these priors bring: the best class in ``labels``, or all that may pass."""
    cls_thr, _, fused_thr = scan_thresholds(rule, -1.0, margin_of(rule))
    size = min(len(priors) * (cls.size if rule.all_classes else 1), max(most, 0) + cls.size + 1)
    slots, count = np.empty(size, np.int64), 0
    for index in sort_by(priors, counting(len(priors))):  # neighbours share cache lines
        prior = priors[index]
        cell, anchor = split(prior, cls.anchors)
        if count > most:
            break
        if not rule.all_classes:
            slots[count] = prior * cls.size + labels[anchor * cls.cells + cell]
            count += 1
            continue
        thr = cls_thr
        if fused_thr > 0 and rule.b:
            share = activated(factor_at(factors, cell, anchor), rule) ** rule.b
            thr = max(
                thr, logit_threshold(min(fused_thr / share, 1.0), rule.a, rule, margin_of(rule))
            )
        for label in range(cls.size):
            slots[count] = prior * cls.size + label
            count += read(cls, cell, anchor, label) >= thr
    return slots[:count]


@kernel
def scan_image(
    layouts: np.ndarray, addresses: np.ndarray, image: int, rule_fields: tuple, most: int, pad: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Return the arrays for ``Selected``, and the number of NaNs passed over: -1 if there were
    more than ``most`` survivors.

    There is a row of ``layouts`` and an address for each class map, then for each box map, then
    for each factor map. A row holds the numbers of a ``Map``, and the bytes of one image and of
    all. Maps come by address because wrapping each in an array would take as long as scanning them.
    """
    rule = Rule(*rule_fields)
    levels = len(layouts) // 3
    slots, starts, nans = np.empty(4096, np.int64), np.zeros(levels + 1, np.int64), 0
    for level in range(levels):
        cls = map_at(layouts, addresses, level, image)
        factors = map_at(layouts, addresses, 2 * levels + level, image)
        start, ranked, has_nans = starts[level], cls, False
        if rule.rank_priors:
            factor_thr = scan_thresholds(rule, -1.0, margin_of(rule))[1]
            ranked, labels, has_nans = best_classes(cls, factors, factor_thr)
        own, skipped = _scan_level(ranked, factors, rule, most - start)
        if rule.rank_priors:
            own = _classes_of(own, labels, cls, factors, rule, most - start)
        if start + len(own) > len(slots):
            slots = _grown(slots[:start], 2 * start + len(own))
        for i in range(len(own)):
            slots[start + i] = own[i]
        starts[level + 1], nans = start + len(own), nans + skipped + has_nans
    if starts[levels] > most:
        starts, nans = np.zeros(levels + 1, np.int64), -1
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
    return places, values, rows, nans
