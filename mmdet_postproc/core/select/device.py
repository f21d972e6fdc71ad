"""The scan in torch operations, for maps that are not on the CPU.

A device pays for each launch and each wait, so all levels and images are handled as one array.

1. One pass over the class maps gives each prior's best value, which is compared with the bar. The
   host waits to learn how many priors pass in each *segment*: one level of one image.
2. Only those priors' classes and boxes are gathered. The pairs of a prior and a class that pass go
   to the host in one copy, which is the second wait.

Where far more pass than ``nms_pre`` keeps, a sort leaves the best of each segment. Scores rise with
the class value, so the best ``limit`` pairs all lie in the ``limit`` best priors.
"""

from __future__ import annotations

import functools
from typing import NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor

from ..candidates import MAX_CANDIDATES, log_non_finite_once
from ..fuse import power_product
from ..kernels.logit_thresholds import TINY, Rule
from .exact import passes
from .joined import as_one, chained, joined, level_runs, level_sizes
from .outputs import BLOCK, Field, Outputs, sigmoid
from .selected import Selected, refuse_too_many

#: A device rounds scores its own way, so the host gets this many beyond the limit to rank again.
_SPARE = 64
#: The host ranks this many surplus candidates of an image rather than have the device sort.
_SURPLUS = 2048
#: The copy has room for this many pairs for each prior and for each image. More take a second one.
_ROOM_PER_PRIOR, _ROOM_PER_IMAGE = 4, 8192
#: Sorting takes about 50 bytes for each pair, so a batch with more is scanned in halves.
_MAX_PAIRS = 2**25


class _Priors(NamedTuple):
    """Some priors, by segment."""

    numbers: Tensor  # (n,) int64: places in ``DeviceScan.best``
    segments: Tensor | None  # (n,) int32, once a sort has needed them
    counts: np.ndarray  # of each segment


class DeviceScan:
    """The first pass over a batch. ``selected`` then serves any limit under the same floors."""

    def __init__(
        self, outputs: Outputs, rule: Rule, inclusive: bool, images: int, check_range: bool = False
    ) -> None:
        self.outputs, self.inclusive, self.images = outputs, inclusive, images
        self._join_levels()
        self.best = _flat([_best_values(grid) for grid in self.cls])
        self.factor = _flat(self.factors) if self.factors else None
        values = [self.best] if self.factor is None else [self.best, self.factor]
        extremes = [own.amax() for own in values]
        if check_range:
            extremes += [grid.amin().float() for grid in (*self.cls, *values[1:])]
        extreme = self._count(rule, extremes)
        #: Only tells with ``check_range``.
        self.lies_in_unit_range = bool(((extreme >= 0) & (extreme <= 1)).all())
        self.has_nan = bool(np.isnan(extreme).any())
        if self.has_nan:  # which has hidden the other classes of its prior
            log_non_finite_once()
            self.best = _flat([_best_classes(grid)[0] for grid in self.cls])
            if self.factor is not None:
                self.best = self.best.masked_fill(self.factor.isnan(), np.nan)
            self._count(rule, [])

    def _join_levels(self) -> None:
        """Set each output's grids, all with the same anchors in a cell, and the segments."""
        outputs, runs = self.outputs, level_runs(self.outputs)
        anchors = [outputs.anchors(run[0]) for run in runs]
        fields = [
            [joined(field, run, count)[: self.images] for run, count in zip(runs, anchors)]
            for field in outputs[:3]
            if isinstance(field, Field)
        ]
        needs_rows = outputs.activation not in ('sigmoid', 'none')
        if needs_rows or len(set(anchors)) > 1:
            runs = [[level for run in runs for level in run]]
            fields = [[as_one(grids)] for grids in fields]
        self.cls, self.preds, self.factors = (*fields, [])[:3]
        if needs_rows:
            scores = outputs.scores_of(self.cls[0].flatten(0, 2))
            self.cls = [scores.reshape(*self.cls[0].shape[:3], -1)]
            self.factors = [grid.float().sigmoid() for grid in self.factors]
        self.segment_images, self.segment_levels = np.array(
            [(image, level) for run in runs for image in range(self.images) for level in run]
        ).T
        sizes = np.array(level_sizes(outputs))[self.segment_levels]
        self.segment_ends = sizes.cumsum()
        self.segment_starts = self.segment_ends - sizes
        self.last_of_runs = np.cumsum([self.images * len(run) for run in runs]) - 1

    def _count(self, rule: Rule, extremes: list[Tensor]) -> np.ndarray:
        """Count the priors that pass. The same wait brings the values of ``extremes``."""
        alive = self._passing(self.best, self.factor, rule)
        if rule.factor_floor >= 0 and self.factor is not None:
            alive &= self.factor >= _bar(rule.factor_floor, True, rule.activated)
        self.running = alive.cumsum(0, dtype=torch.int32)
        ends = self.segment_ends.tolist()
        totals = [self.running[end - 1] if end else self.running.new_zeros(()) for end in ends]
        told = torch.stack([*totals, *(value.view(torch.int32) for value in extremes)])
        self.totals, numbers = told[: len(ends)], np.array(told.tolist(), np.int32)
        self.counts = np.diff(numbers[: len(ends)], prepend=0).astype(np.int64)
        return numbers[len(ends) :].view(np.float32)

    def selected(self, rule: Rule) -> list[Selected]:
        """What may be selected in each image."""
        classes, width = self.cls[0].shape[3], self.preds[0].shape[3]
        if not self.counts.any():
            width += 0 if self.outputs.by_label is None else self.outputs.by_label.shape[3]
            nothing = np.zeros((0, 3), np.int64), np.zeros((2, 0)), np.zeros((0, width), np.float32)
            return [self._image(*nothing, rule) for _ in range(self.images)]
        priors = self._priors(rule)
        count = len(priors.numbers)
        if count * classes > _MAX_PAIRS and self.images > 1:
            return self._in_halves(rule)
        rows, preds = self._gather(priors)
        factor = None if self.factor is None else self.factor.index_select(0, priors.numbers)
        per_prior = [priors.numbers, preds, *([] if factor is None else [factor])]
        if classes == 1 or (rule.rank_priors and not rule.all_classes):
            labels = (_best_classes(rows) if self.has_nan else rows.max(1))[1]
            pairs = labels.add(torch.arange(count, device=rows.device), alpha=classes)
            return self._by_image(self._fetch(per_prior, rows, pairs), priors.counts, rule)

        factor = None if factor is None else factor[:, None]
        alive = self._passing(rows, factor, rule)
        wanted = priors.counts * classes if rule.all_classes else self._cut(priors, rule, classes)
        most = int(wanted.sum()) + _SURPLUS * self.images
        # Where priors were cut, or most of them pass, so do many classes of each.
        is_crowded = priors.segments is not None or 2 * count > len(self.best)
        total = rows.numel()
        if total <= most or not is_crowded:
            running = alive.flatten().cumsum(0, dtype=torch.int32)
            room = _ROOM_PER_PRIOR * count + _ROOM_PER_IMAGE * self.images
            pairs = _first_places(running, min(total, room))
            *fetched, (total,) = self._fetch(per_prior, rows, pairs, running[-1:])
            if total <= room:
                return self._by_image(fetched, priors.counts, rule, total)
        if total > most:
            ranks = self._ranks(rows, factor, rule).masked_fill(~alive, -np.inf).flatten()
            segments = self._segments(priors)[:, None].expand(rows.shape).flatten()
            pairs = _best_of_segments(ranks, segments, priors.counts * classes, wanted)
        elif total > MAX_CANDIDATES * self.images:
            refuse_too_many()
        else:
            pairs = _first_places(running, int(total))
        return self._by_image(self._fetch(per_prior, rows, pairs), priors.counts, rule)

    def _passing(self, values: Tensor, factor: Tensor | None, rule: Rule) -> Tensor:
        """Exactly which pass the class floor, and a slight superset for the fused floor."""
        if rule.fused_floor < 0:
            return values >= _bar(rule.cls_floor, self.inclusive, rule.activated)
        margin = 1 - 1e-5 * max(1.0, rule.a + rule.b)
        alive = _fused(values, factor, rule) >= rule.fused_floor * margin - TINY
        return alive & ~values.isnan() if rule.a == 0 else alive  # NaN^0 is 1

    def _ranks(self, values: Tensor, factor: Tensor | None, rule: Rule) -> Tensor:
        if rule.rank_fused:
            return _fused(values, factor, rule)
        scores = _scores(values, rule)
        if rule.fused_floor < 0:
            return scores
        # What only the margin has let pass must not push out others.
        is_sure = passes(_fused(values, factor, rule), rule.fused_floor, self.inclusive)
        return scores.masked_fill(~is_sure, -1.0)

    def _cut(self, priors: _Priors, rule: Rule, classes: int = 1) -> np.ndarray:
        """How many of each segment the host needs."""
        return np.minimum(priors.counts * classes, min(rule.limit, 2**62) + _SPARE)

    def _priors(self, rule: Rule) -> _Priors:
        """Those that pass; or the best of them, if they are too many."""
        numbers = _first_places(self.running, int(self.counts.sum()))
        priors = _Priors(numbers, None, self.counts)
        wanted = self._cut(priors, rule)
        if len(numbers) <= wanted.sum() + _SURPLUS * self.images:
            return priors
        uses_factor = rule.rank_fused or rule.fused_floor >= 0
        factor = self.factor[numbers] if uses_factor and self.factor is not None else None
        ranks, segments = self._ranks(self.best[numbers], factor, rule), self._segments(priors)
        # In rising order again, as ties between pairs go to the earlier prior.
        chosen = _best_of_segments(ranks, segments, self.counts, wanted).sort().values
        return _Priors(numbers[chosen], segments[chosen], wanted)

    def _segments(self, priors: _Priors) -> Tensor:
        if priors.segments is not None:
            return priors.segments
        return _first_places(self.totals, len(priors.numbers), out_int32=True)

    def _gather(self, priors: _Priors) -> tuple[Tensor, Tensor]:
        """The class values and the box predictions of the priors."""
        anchors = self.cls[0].shape[2]
        cells, anchor = _divmod(priors.numbers, anchors) if anchors > 1 else (priors.numbers, None)
        stops = priors.counts.cumsum()[self.last_of_runs].tolist()
        rows, preds, first_cell = [], [], 0
        for cls, boxes, start, stop in zip(self.cls, self.preds, [0, *stops], stops):
            if stop > start:
                own = cells[start:stop] - first_cell if first_cell else cells[start:stop]
                place = _divmod(own, cls.shape[1]) if self.images > 1 else (0, own)
                index = (*place, 0 if anchor is None else anchor[start:stop])
                rows.append(cls[index])
                preds.append(boxes[index])
            first_cell += self.images * cls.shape[1]
        return chained(rows).float().contiguous(), chained(preds).float()

    def _fetch(
        self, per_prior: list[Tensor], rows: Tensor, pairs: Tensor, *more: Tensor
    ) -> list[np.ndarray]:
        """Bring the pairs, their values, and all the rest to the host in one copy."""
        parts = [pairs, rows.flatten().index_select(0, pairs), *per_prior]
        if self.outputs.by_label is not None:
            row, label = _divmod(pairs, rows.shape[1])
            by_label = self.outputs.by_label.detach().flatten(0, 1)
            parts.append(by_label[per_prior[0][row], label].float())
        parts += more
        words = [part.flatten().view(torch.int32) for part in parts]
        arrays = np.split(torch.cat(words).cpu().numpy(), np.cumsum([*map(len, words)])[:-1])
        return [own.view(_TYPES[part.dtype]).reshape(part.shape) for own, part in zip(arrays, parts)]

    def _by_image(
        self, fetched: list[np.ndarray], counts: np.ndarray, rule: Rule, total: int | None = None
    ) -> list[Selected]:
        """From what ``_fetch`` gives, of whose pairs the first ``total`` count."""
        pairs, values, numbers, preds, *rest = fetched
        rows, labels = np.divmod(pairs[:total], self.cls[0].shape[3])
        segments = np.arange(len(counts)).repeat(counts)[rows]
        priors = numbers[rows] - self.segment_starts[segments]
        places = np.stack((self.segment_levels[segments], priors, labels), 1)
        scores = np.stack((values[:total], values[:total] if self.factor is None else rest[0][rows]))
        preds = preds.take(rows, 0)
        if self.outputs.by_label is not None:
            preds = np.concatenate((preds, rest[-1][:total]), 1)
        images = self.segment_images[segments]
        if self.has_nan:
            images[np.isnan(scores[0])] = -1
        owns = (np.flatnonzero(images == image) for image in range(self.images))
        return [
            self._image(places.take(own, 0), scores.take(own, 1), preds.take(own, 0), rule)
            for own in owns
        ]

    def _image(
        self, places: np.ndarray, scores: np.ndarray, preds: np.ndarray, rule: Rule
    ) -> Selected:
        if len(places) > MAX_CANDIDATES:
            refuse_too_many()
        padded = np.zeros((2, len(places) + -len(places) % BLOCK), np.float32)
        padded[:, : len(places)] = scores
        return Selected.from_scan(places, padded, preds, not rule.activated, bool(self.factors))

    def _in_halves(self, rule: Rule) -> list[Selected]:
        def half(start: int, stop: int) -> list[Selected]:
            outputs = self.outputs.mapped(lambda maps: maps[start:stop])
            return DeviceScan(outputs, rule, self.inclusive, stop - start).selected(rule)

        return half(0, self.images // 2) + half(self.images // 2, self.images)


_TYPES = {torch.int64: np.int64, torch.int32: np.int32, torch.float32: np.float32}


def _flat(parts: Sequence[Tensor]) -> Tensor:
    return chained([part.flatten() for part in parts]).float()


def _best_values(grid: Tensor) -> Tensor:
    """The largest of each prior's classes, or NaN if it has one."""
    if grid.shape[3] == 1:
        return grid
    if grid.stride(3) == 1:
        return grid.amax(3)
    # CUDA reads in the order of the result, which must therefore be the order of the memory.
    return grid.permute(0, 2, 3, 1).amax(2).transpose(1, 2)


def _best_classes(values: Tensor) -> tuple[Tensor, Tensor]:
    """Each prior's largest value that is not NaN, or NaN if all are; and its first class."""
    ordered = values.float().nan_to_num(-np.inf, np.inf)  # a true -inf becomes the lowest number
    index = ordered.max(-1, keepdim=True).indices
    return values.gather(-1, index)[..., 0], index[..., 0]


def _scores(values: Tensor, rule: Rule) -> Tensor:
    return values if rule.activated else sigmoid(values)


def _fused(values: Tensor, factor: Tensor | None, rule: Rule) -> Tensor:
    factors = _scores(factor, rule) if rule.b and factor is not None else None
    return power_product(_scores(values, rule), factors, (rule.a, rule.b))


@functools.lru_cache(maxsize=256)
def _bar(floor: float, inclusive: bool, activated: bool) -> float:
    """The least float32 whose score passes ``floor`` on the host."""
    if floor < 0:
        return -np.inf
    if activated:
        return floor if inclusive else float(np.nextafter(np.float32(floor), np.float32(np.inf)))
    fails, reaches = -200.0, 200.0
    while (middle := float(np.float32((fails + reaches) / 2))) not in (fails, reaches):
        if passes(sigmoid(torch.from_numpy(np.array([middle], np.float32))), floor, inclusive):
            reaches = middle
        else:
            fails = middle
    return reaches


def _first_places(running: Tensor, count: int, out_int32: bool = False) -> Tensor:
    """Where a running total first exceeds 0, 1, ... ``count - 1``; or its last place, if never.

    This is ``nonzero`` without its wait.
    """
    steps = torch.arange(count, dtype=torch.int32, device=running.device)
    if len(running) == 1:
        return torch.zeros_like(steps, dtype=torch.int32 if out_int32 else torch.int64)
    return torch.searchsorted(running[:-1], steps, right=True, out_int32=out_int32)


def _best_of_segments(
    ranks: Tensor, segments: Tensor, counts: np.ndarray, wanted: np.ndarray
) -> Tensor:
    """The places of the ``wanted`` highest ranks of each segment. Of equals the earlier wins."""
    order = ranks.sort(stable=True, dim=0, descending=True).indices
    if len(counts) == 1:
        return order[: int(wanted[0])]
    by_segment = segments[order].sort(stable=True, dim=0).indices
    starts = counts.cumsum() - counts
    ranges = zip(starts.tolist(), (starts + wanted).tolist())
    return order[chained([by_segment[start:stop] for start, stop in ranges if stop > start])]


def _divmod(numbers: Tensor, divisor: int) -> tuple[Tensor, Tensor]:
    return torch.div(numbers, divisor, rounding_mode='trunc'), numbers % divisor
