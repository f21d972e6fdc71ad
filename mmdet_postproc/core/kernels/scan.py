"""One pass over a level's class logits that keeps all that selection could choose.

Logits are compared with a bar in the layout and float type they arrive in, and the bar rises once
``limit`` candidates are in hand. Every bar is lowered by a margin for rounding, so the result is a
slight superset, which ``select.settle`` trims with the exact scores.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .jit import helper, kernel, leaf
from .simd import FLOAT32, WORD, lowest_bit, reaching, value_at
from .sorting import kth_largest

_SATURATED = 17.5  # from here on a float32 sigmoid is exactly 1
_VANISHED = -89.0  # and from here down exactly 0
_TINY = 1e-30  # below this float32 scores lose precision, so the margins do not hold


class Map(NamedTuple):
    """One image's part of an output map: channels ``first`` to ``first + count`` of each prior."""

    raw: np.ndarray  # its bytes
    kind: int  # simd.FLOAT32, FLOAT16 or BFLOAT16
    planar: bool  # channels first, as opposed to channels last
    cells: int  # height * width
    anchors: int  # priors in a cell
    width: int  # channels of a prior
    first: int
    count: int


class Rule(NamedTuple):
    """Floors are scores, and negative where there is none. The fused score is cls^a * factor^b."""

    cls_floor: float
    factor_floor: float
    fused_floor: float
    a: float
    b: float
    limit: int
    rank_fused: bool
    rank_priors: bool  # rank each prior once, by its best class
    all_classes: bool  # with rank_priors: a chosen prior brings all its classes
    activated: bool  # the maps hold scores, not logits


@leaf
def _read(source: Map, cell: int, anchor: int, channel: int) -> float:
    channel += anchor * source.width + source.first
    if source.planar:
        return value_at(source.raw, channel * source.cells + cell, source.kind)
    return value_at(source.raw, cell * source.anchors * source.width + channel, source.kind)


@leaf
def _factor(factors: Map, cell: int, anchor: int) -> float:
    return _read(factors, cell, anchor, 0) if factors.count else np.float32(np.inf)


@leaf
def _score(value: float, rule: Rule) -> float:
    return np.float64(value) if rule.activated else 1.0 / (1.0 + np.exp(-np.float64(value)))


@leaf
def _fused(value: float, factor: float, rule: Rule) -> float:
    score = _score(value, rule)
    other = _score(factor, rule) if rule.b else 1.0
    if rule.a == rule.b:
        return score * other if rule.a == 1 else (score * other) ** rule.a
    return score**rule.a * other**rule.b


@leaf
def _bar(score: float, exponent: float, rule: Rule, margin: float) -> float:
    """The raw value whose score, raised to ``exponent``, is ``score * margin``."""
    if score < 0 or exponent == 0 or (score == 0 and rule.activated):
        return -np.inf
    root = (score * margin) ** (1.0 / exponent)
    if rule.activated:
        return root
    if root < _TINY:
        return _VANISHED if margin < 1 else np.log(_TINY)
    return np.log(root / (1 - root)) if root < 1 else np.inf


@leaf
def _margin(rule: Rule) -> float:
    return 1 - 2e-6 * max(1.0, min(rule.a + rule.b, 1e5))


@leaf
def _bars(rule: Rule, cutoff: float, margin: float) -> tuple[float, float, float]:
    """The bars for class value, factor and fused score, where a ranked score must be ``cutoff``."""
    cls = max(rule.cls_floor, -1.0 if rule.rank_fused else cutoff)
    fused = max(rule.fused_floor, cutoff if rule.rank_fused else -1.0)
    return (
        max(_bar(cls, 1.0, rule, margin), _bar(fused, rule.a, rule, margin)),
        max(_bar(rule.factor_floor, 1.0, rule, margin), _bar(fused, rule.b, rule, margin)),
        fused * margin if fused > _TINY else -1.0,
    )


@leaf
def _best_class(cls: Map, cell: int, anchor: int) -> tuple[int, float]:
    """The first of the largest values of a prior, or a NaN if it has one."""
    label, best = 0, _read(cls, cell, anchor, 0)
    for channel in range(1, cls.count):
        value = _read(cls, cell, anchor, channel)
        if value > best or value != value:
            label, best = channel, value
    return label, best


@leaf
def _open_words(cls: Map, factors: Map, bar: float, words: np.ndarray) -> None:
    """Mark, for each word of a row of ``_collect``, the values that are worth comparing."""
    length = cls.cells if cls.planar else cls.count
    for anchor in range(len(words)):
        for word in range(words.shape[1]):
            size = min(WORD, length - word * WORD)
            mask = -1 if size == WORD else (1 << size) - 1
            if cls.planar and factors.count and bar > -np.inf:
                for bit in range(size):
                    mask ^= np.int64(_factor(factors, word * WORD + bit, anchor) < bar) << bit
            words[anchor, word] = mask


@leaf
def _collect(
    cls: Map,
    factors: Map,
    rule: Rule,
    cutoff: float,
    words: np.ndarray,
    seen: np.ndarray,
    slots: np.ndarray,
    keys: np.ndarray,
    state: np.ndarray,
) -> bool:
    """Append candidates until the map ends (true) or the buffer is full (false).

    A slot is ``prior * classes + label``. ``state`` holds the row and word to go on from, the
    number of candidates and the number of NaNs. A row is a run of consecutive values.
    """
    cls_bar, factor_bar, fused_bar = _bars(rule, cutoff, _margin(rule))
    # Only a candidate that surely passes every floor may push another out of the top `limit`,
    # unless the floor tests the score that is ranked.
    above = 2 - _margin(rule)
    sure_cls = _bar(rule.cls_floor, 1.0, rule, above) if rule.rank_fused else -np.inf
    sure_factor = _bar(rule.factor_floor, 1.0, rule, above)
    sure_fused = -1.0 if rule.rank_fused else max(rule.fused_floor * above, _TINY)
    needs_fused = rule.rank_fused or rule.fused_floor >= 0
    last_word = (len(cls.raw) >> (2 if cls.kind == FLOAT32 else 1)) - WORD
    per_anchor = cls.count if cls.planar else cls.cells
    first_word, count, bar = state[1], state[2], np.float32(cls_bar)
    for row in range(state[0], cls.anchors * per_anchor):
        if cls.planar:
            anchor, cell, label = row // cls.count, 0, row % cls.count
            start = (anchor * cls.width + cls.first + label) * cls.cells
        else:
            anchor, cell, label = row % cls.anchors, row // cls.anchors, 0
            start = row * cls.width + cls.first
            if _factor(factors, cell, anchor) < factor_bar:
                first_word = words.shape[1]
        for word in range(first_word, words.shape[1]):
            mask, at = words[anchor, word], start + word * WORD
            if mask and at <= last_word:
                mask &= reaching(cls.raw, at, cls.kind, bar)
            if mask and count + WORD > len(slots):
                state[0], state[1], state[2] = row, word, count
                return False
            while mask:
                bit = lowest_bit(mask)
                mask &= mask - 1
                if cls.planar:
                    cell = word * WORD + bit
                else:
                    label = word * WORD + bit
                chosen, value = label, value_at(cls.raw, at + bit, cls.kind)
                factor, prior = _factor(factors, cell, anchor), cell * cls.anchors + anchor
                if value < bar or factor < factor_bar:
                    continue
                if rule.rank_priors:
                    if seen[prior]:
                        continue
                    seen[prior] = True
                    chosen, value = _best_class(cls, cell, anchor)
                if value != value or factor != factor:
                    state[3] += 1
                    continue
                fused = _fused(value, factor, rule) if needs_fused else np.inf
                if fused < fused_bar:
                    continue
                if value < sure_cls or factor < sure_factor or fused < sure_fused:
                    keys[count] = np.inf
                elif rule.rank_fused:
                    keys[count] = fused
                else:
                    keys[count] = min(value, 1e38 if rule.activated else _SATURATED)
                slots[count] = prior * cls.count + chosen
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
    cutoff = kth if rule.rank_fused else _score(np.float32(kth), rule)
    floor = cutoff * _margin(rule) if rule.rank_fused else _bar(cutoff, 1.0, rule, _margin(rule))
    if cutoff < _TINY:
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
def _grown(array: np.ndarray) -> np.ndarray:
    larger = np.empty(2 * len(array), array.dtype)
    for i in range(len(array)):
        larger[i] = array[i]
    return larger


@helper
def _with_all_classes(cls: Map, factors: Map, rule: Rule, slots: np.ndarray) -> np.ndarray:
    cls_bar, _, fused_bar = _bars(rule, -1.0, _margin(rule))
    expanded, count = np.empty(len(slots) * cls.count, np.int64), 0
    for slot in slots:
        prior = slot // cls.count
        cell, anchor = prior // cls.anchors, prior % cls.anchors
        bar = cls_bar
        if fused_bar > 0 and rule.b:
            share = _score(_factor(factors, cell, anchor), rule) ** rule.b
            bar = max(bar, _bar(min(fused_bar / share, 1.0), rule.a, rule, _margin(rule)))
        for label in range(cls.count):
            expanded[count] = prior * cls.count + label
            count += _read(cls, cell, anchor, label) >= bar
    return expanded[:count]


@helper
def _gather(
    cls: Map, factors: Map, preds: Map, level: int, slots: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    places = np.empty((len(slots), 3), np.int64)
    values = np.empty((len(slots), 2 + preds.count), np.float32)
    for i in range(len(slots)):
        prior, label = slots[i] // cls.count, slots[i] % cls.count
        cell, anchor = prior // cls.anchors, prior % cls.anchors
        places[i, 0], places[i, 1], places[i, 2] = level, prior, label
        values[i, 0], values[i, 1] = _read(cls, cell, anchor, label), _factor(factors, cell, anchor)
        for channel in range(preds.count):
            values[i, 2 + channel] = _read(preds, cell, anchor, channel)
    return places, values


@kernel
def scan_level(
    cls_raw: np.ndarray,
    cls_layout: tuple,
    factor_raw: np.ndarray,
    factor_layout: tuple,
    pred_raw: np.ndarray,
    pred_layout: tuple,
    rule_fields: tuple,
    level: int,
    most: int,
) -> tuple[np.ndarray, np.ndarray, int]:
    """Return (level, prior, label) and (class value, factor, box prediction...) of each survivor,
    and the number of NaNs passed over: -1 if there were more than ``most`` survivors.

    Maps and rule come as plain tuples, which numba takes from Python much faster than named ones.
    """
    cls, factors = Map(cls_raw, *cls_layout), Map(factor_raw, *factor_layout)
    preds, rule = Map(pred_raw, *pred_layout), Rule(*rule_fields)
    words = np.empty((cls.anchors, -(-(cls.cells if cls.planar else cls.count) // WORD)), np.int64)
    _open_words(cls, factors, _bars(rule, -1.0, _margin(rule))[1], words)
    seen = np.zeros(cls.cells * cls.anchors if rule.rank_priors else 0, np.uint8)
    size = 2 * min(rule.limit, 2048) + 4 * WORD
    slots, keys = np.empty(size, np.int64), np.empty(size, np.float64)
    state, cutoff, done = np.zeros(4, np.int64), -1.0, rule.limit == 0
    while not done and state[2] <= most:
        done = _collect(cls, factors, rule, cutoff, words, seen, slots, keys, state)
        if state[2] > rule.limit:
            state[2], reached = _prune(rule, slots, keys, state[2])
            cutoff = max(cutoff, reached)
        if not done and 3 * (state[2] + WORD) > 2 * len(slots):
            slots, keys = _grown(slots), _grown(keys)
    slots = slots[: state[2]]
    if rule.all_classes and len(slots) <= most:
        slots = _with_all_classes(cls, factors, rule, slots)
    too_many = len(slots) > most
    places, values = _gather(cls, factors, preds, level, slots[: 0 if too_many else len(slots)])
    return places, values, -1 if too_many else state[3]
