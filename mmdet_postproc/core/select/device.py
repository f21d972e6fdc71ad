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
from typing import Callable, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..instances import MAX_CANDIDATES, log_non_finite_once
from ..kernels.logit_thresholds import TINY, Rule
from ..stages.fusion import power_product
from .exact import least_passing, passes
from .joined import as_flat, as_one, chained, joined, level_runs, level_sizes
from .outputs import BLOCK, Field, Outputs, sigmoid
from .segments import divided, download, first_of_each, first_places, ranking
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


class _Fetched(NamedTuple):
    pairs: np.ndarray  # (m,) the row of each one's prior, times the classes, plus its label
    numbers: np.ndarray  # (n,) of the priors
    values: np.ndarray  # (m,)
    preds: np.ndarray  # (n, k)
    factor: np.ndarray | None  # (n, 1)
    by_label: np.ndarray | None  # (m, k)
    total: int  # how many pairs pass: the rest of ``m`` is padding, or some are missing


class DeviceScan:
    """The first pass over a batch. ``selected`` then serves any limit under the same floors."""

    def __init__(
        self, outputs: Outputs, rule: Rule, inclusive: bool, images: int, check_range: bool = False
    ) -> None:
        self.outputs, self.inclusive, self.images = outputs, inclusive, images
        self._rankings: dict[bool, tuple[Tensor, Tensor]] = {}
        self._join_levels()
        values = as_flat([*map(_best_values, self.cls), *self.factors])
        self.best, factor = values[: self.segment_ends[-1]], values[self.segment_ends[-1] :]
        self.factor = factor if self.factors else None
        extremes = [values.amax()]
        if check_range:
            extremes += [grid.amin().float() for grid in (*self.cls, values)]
        extreme = self._count(rule, extremes)
        #: Only tells with ``check_range``.
        self.lies_in_unit_range = bool(((extreme >= 0) & (extreme <= 1)).all())
        self.has_nan = bool(np.isnan(extreme).any())
        if self.has_nan:  # which has hidden the other classes of its prior
            log_non_finite_once()
            self.best = as_flat([_best_classes(grid)[0] for grid in self.cls])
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
            alive &= self.factor >= least_passing(rule.factor_floor, True, rule.activated)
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
        takes_one_class = classes == 1 or (rule.rank_priors and not rule.all_classes)
        priors = self._priors(rule, in_order=not takes_one_class)
        count = len(priors.numbers)
        if count * classes > _MAX_PAIRS and self.images > 1:
            return self._in_halves(rule)
        if count * classes >= 2**31:
            refuse_too_many()
        rows, preds = self._gather(priors)
        factor = None if self.factor is None else self.factor[priors.numbers][:, None]
        fetch = functools.partial(self._fetch, priors.numbers, preds, factor, rows)
        if not takes_one_class:
            return self._by_image(self._pairs(priors, rows, factor, rule, fetch), priors, rule)
        pairs = torch.arange(0, count * classes, classes, device=rows.device)
        if classes > 1:
            pairs += (_best_classes(rows) if self.has_nan else rows.max(1))[1]
        return self._by_image(fetch(pairs), priors, rule)

    def _pairs(
        self,
        priors: _Priors,
        rows: Tensor,
        factor: Tensor | None,
        rule: Rule,
        fetch: Callable[..., _Fetched],
    ) -> _Fetched:
        """Fetch the pairs that pass; or the best of them, if they are too many."""
        sizes = priors.counts * rows.shape[1]
        wanted = sizes if rule.all_classes else _needed(sizes, rule)
        total, most = rows.numel(), int(wanted.sum()) + _SURPLUS * self.images
        # Where priors were cut, or most of them pass, so do many classes of each.
        is_crowded = priors.segments is not None or 2 * len(rows) > len(self.best)
        if total <= most or not is_crowded:
            running = self._passing(rows, factor, rule).flatten().cumsum(0, dtype=torch.int32)
            room = _ROOM_PER_PRIOR * len(rows) + _ROOM_PER_IMAGE * self.images
            fetched = fetch(first_places(running, min(total, room)), running[-1:])
            total = fetched.total
            if total <= room:
                return fetched
            if total <= most:
                if total > MAX_CANDIDATES * self.images:
                    refuse_too_many()
                return fetch(first_places(running, total))
        ranks = self._ranks(rows, factor, rule)
        if self.has_nan or (rule.rank_fused and rule.cls_floor >= 0):  # else what fails ranks last
            ranks = ranks.masked_fill(~self._passing(rows, factor, rule), -np.inf)
        segments = self._segments(priors)[:, None].expand(rows.shape).flatten()
        order, _ = ranking(ranks.flatten(), segments)
        return fetch(first_of_each(order, sizes, wanted))

    def _passing(self, values: Tensor, factor: Tensor | None, rule: Rule) -> Tensor:
        """Exactly which pass the class floor, and a slight superset for the fused floor."""
        if rule.fused_floor < 0:
            return values >= least_passing(rule.cls_floor, self.inclusive, rule.activated)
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

    def _priors(self, rule: Rule, in_order: bool) -> _Priors:
        """Those that pass; or the best of them, if they are too many."""
        count, wanted = int(self.counts.sum()), _needed(self.counts, rule)
        if count <= wanted.sum() + _SURPLUS * self.images:
            return _Priors(first_places(self.running, count), None, self.counts)
        if rule.rank_fused not in self._rankings:
            every = _Priors(first_places(self.running, count), None, self.counts)
            uses_factor = rule.rank_fused or rule.fused_floor >= 0
            factor = self.factor[every.numbers] if uses_factor and self.factor is not None else None
            ranks = self._ranks(self.best[every.numbers], factor, rule)
            order, segments = ranking(ranks, self._segments(every))
            self._rankings[rule.rank_fused] = every.numbers[order], segments
        numbers, segments = (
            first_of_each(ranked, self.counts, wanted) for ranked in self._rankings[rule.rank_fused]
        )
        # Ties between pairs go to the earlier prior.
        return _Priors(numbers.sort().values if in_order else numbers, segments, wanted)

    def _segments(self, priors: _Priors) -> Tensor:
        if priors.segments is not None:
            return priors.segments
        return first_places(self.totals, len(priors.numbers), out_int32=True)

    def _gather(self, priors: _Priors) -> tuple[Tensor, Tensor]:
        """The class values and the box predictions of the priors."""
        anchors = self.cls[0].shape[2]
        cells, anchor = divided(priors.numbers, anchors) if anchors > 1 else (priors.numbers, None)
        stops = priors.counts.cumsum()[self.last_of_runs].tolist()
        rows, preds, first_cell = [], [], 0
        for cls, boxes, start, stop in zip(self.cls, self.preds, [0, *stops], stops):
            if stop > start:
                own = cells[start:stop] - first_cell if first_cell else cells[start:stop]
                place = divided(own, cls.shape[1]) if self.images > 1 else (0, own)
                index = (*place, 0 if anchor is None else anchor[start:stop])
                rows.append(cls[index])
                preds.append(boxes[index])
            first_cell += self.images * cls.shape[1]
        return chained(rows).float().contiguous(), chained(preds).float()

    def _fetch(
        self,
        numbers: Tensor,
        preds: Tensor,
        factor: Tensor | None,
        rows: Tensor,
        pairs: Tensor,
        total: Tensor | None = None,
    ) -> _Fetched:
        """Bring all to the host in one copy. ``total`` says how many pass, if not just these."""
        by_label = self.outputs.by_label
        if by_label is not None:
            row, label = divided(pairs, rows.shape[1])
            by_label = by_label.detach().flatten(0, 1)[numbers[row], label].float()
        parts = pairs, numbers, rows.flatten()[pairs], preds, factor, by_label, total
        *arrays, told = download(parts)
        return _Fetched._make((*arrays, len(pairs) if told is None else int(told[0])))

    def _by_image(self, fetched: _Fetched, priors: _Priors, rule: Rule) -> list[Selected]:
        total = fetched.total
        rows, labels = np.divmod(fetched.pairs[:total], self.cls[0].shape[3])
        segments = np.arange(len(priors.counts)).repeat(priors.counts)[rows]
        within_level = fetched.numbers[rows] - self.segment_starts[segments]
        places = np.stack((self.segment_levels[segments], within_level, labels), 1)
        values, preds = fetched.values[:total], fetched.preds.take(rows, 0)
        scores = np.stack((values, values if fetched.factor is None else fetched.factor[rows, 0]))
        if fetched.by_label is not None:
            preds = np.concatenate((preds, fetched.by_label[:total]), 1)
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


def _needed(counts: np.ndarray, rule: Rule) -> np.ndarray:
    """How many of each segment's the host needs."""
    return np.minimum(counts, rule.limit + _SPARE)
