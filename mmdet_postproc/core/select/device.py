"""The scan in torch operations, for maps that are not on the CPU.

Kernel launches and host syncs dominate the cost, so all levels and images form one flat array.

1. One pass over the class maps gives each prior's maximum, which is compared with the threshold.
   The first sync fetches how many priors pass in each *segment*: one level of one image.
2. Only those priors' classes and boxes are gathered. The (prior, class) pairs that pass go to the
   host in one copy, which is the second sync.

If far more pass than ``nms_pre`` keeps, a sort takes the top-k of each segment. Scores increase
with the class value, so the top ``limit`` pairs all lie in the top ``limit`` priors.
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
from .exact import min_passing_value, passes
from .joined import concat, flatten_grids, level_runs, level_sizes, merge_grids, run_grid
from .outputs import BLOCK, Field, Outputs, sigmoid
from .segments import download, nonzero_from_cumsum, segment_heads, segmented_argsort, tensor_divmod
from .selected import Selected, refuse_too_many

#: A device rounds scores differently, so the host re-ranks this many candidates beyond the top-k.
_TOPK_MARGIN = 64
#: Up to this many surplus candidates per image are ranked on the host, to avoid a device sort.
_MAX_HOST_SURPLUS = 2048
#: The first copy holds this many pairs per prior and per image. More need a second copy.
_CAPACITY_PER_PRIOR, _CAPACITY_PER_IMAGE = 4, 8192
#: Sorting takes about 50 bytes for each pair, so a batch with more is scanned in halves.
_MAX_PAIRS = 2**25


class _Priors(NamedTuple):
    """A subset of the priors, sorted by segment."""

    indices: Tensor  # (n,) int64 indices into ``DeviceScan.best``
    segments: Tensor | None  # (n,) int32, once a sort has needed them
    counts: np.ndarray  # the number of priors in each segment


class _Fetched(NamedTuple):
    """The host's copy of n priors and of m (prior, class) pairs among them."""

    pairs: np.ndarray  # (m,) the prior's row * classes + label
    indices: np.ndarray  # (n,) of the priors
    values: np.ndarray  # (m,)
    preds: np.ndarray  # (n, k)
    factor: np.ndarray | None  # (n, 1)
    by_label: np.ndarray | None  # (m, k)
    total: int  # how many pairs pass: below m the rest is padding, above m some are missing


class DeviceScan:
    """The first pass over a batch. ``selected`` reuses it for any top-k with these thresholds."""

    def __init__(
        self, outputs: Outputs, rule: Rule, inclusive: bool, images: int, check_range: bool = False
    ) -> None:
        self.outputs, self.inclusive, self.images = outputs, inclusive, images
        self._rankings: dict[bool, tuple[Tensor, Tensor]] = {}
        self._join_levels()
        values = flatten_grids([*map(_best_values, self.cls), *self.factors])
        self.best, factor = values[: self.segment_ends[-1]], values[self.segment_ends[-1] :]
        self.factor = factor if self.factors else None
        extremes = [values.amax()]
        if check_range:
            extremes += [grid.amin().float() for grid in (*self.cls, values)]
        extreme = self._count(rule, extremes)
        #: Only valid with ``check_range``.
        self.lies_in_unit_range = bool(((extreme >= 0) & (extreme <= 1)).all())
        self.has_nan = bool(np.isnan(extreme).any())
        if self.has_nan:  # the maximum of a prior with a NaN is NaN, which hides its other classes
            log_non_finite_once()
            self.best = flatten_grids([_best_classes(grid)[0] for grid in self.cls])
            if self.factor is not None:
                self.best = self.best.masked_fill(self.factor.isnan(), np.nan)
            self._count(rule, [])

    def _join_levels(self) -> None:
        """Concatenate the levels into grids with equal anchor counts, and define the segments."""
        outputs, runs = self.outputs, level_runs(self.outputs)
        anchors = [outputs.anchors(run[0]) for run in runs]
        fields = [
            [run_grid(field, run, count)[: self.images] for run, count in zip(runs, anchors)]
            for field in outputs[:3]
            if isinstance(field, Field)
        ]
        needs_rows = outputs.activation not in ('sigmoid', 'none')
        if needs_rows or len(set(anchors)) > 1:
            runs = [[level for run in runs for level in run]]
            fields = [[merge_grids(grids)] for grids in fields]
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
        """Count the priors that pass, and fetch the values of ``extremes`` in the same sync."""
        is_passing = self._passing(self.best, self.factor, rule)
        if rule.factor_thr >= 0 and self.factor is not None:
            is_passing &= self.factor >= min_passing_value(rule.factor_thr, True, rule.activated)
        self.cumulative = is_passing.cumsum(0, dtype=torch.int32)
        ends = self.segment_ends.tolist()
        totals = [
            self.cumulative[end - 1] if end else self.cumulative.new_zeros(()) for end in ends
        ]
        summary = torch.stack([*totals, *(value.view(torch.int32) for value in extremes)])
        self.totals, fetched = summary[: len(ends)], np.array(summary.tolist(), np.int32)
        self.counts = np.diff(fetched[: len(ends)], prepend=0).astype(np.int64)
        return fetched[len(ends) :].view(np.float32)

    def selected(self, rule: Rule) -> list[Selected]:
        """A superset of the selected candidates of each image."""
        classes, width = self.cls[0].shape[3], self.preds[0].shape[3]
        if not self.counts.any():
            width += 0 if self.outputs.by_label is None else self.outputs.by_label.shape[3]
            empty = np.zeros((0, 3), np.int64), np.zeros((2, 0)), np.zeros((0, width), np.float32)
            return [self._image(*empty, rule) for _ in range(self.images)]
        takes_one_class = classes == 1 or (rule.rank_priors and not rule.all_classes)
        priors = self._priors(rule, in_order=not takes_one_class)
        count = len(priors.indices)
        if count * classes > _MAX_PAIRS and self.images > 1:
            return self._in_halves(rule)
        if count * classes >= 2**31:
            refuse_too_many()
        rows, preds = self._gather(priors)
        factor = None if self.factor is None else self.factor[priors.indices][:, None]
        fetch = functools.partial(self._fetch, priors.indices, preds, factor, rows)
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
        """Fetch the pairs that pass, or only their top-k if there are too many."""
        sizes = priors.counts * rows.shape[1]
        limits = sizes if rule.all_classes else _topk_counts(sizes, rule)
        total, max_unsorted = rows.numel(), int(limits.sum()) + _MAX_HOST_SURPLUS * self.images
        # If the priors were limited to a top-k, or most of them pass, many classes of each pass
        # too.
        is_crowded = priors.segments is not None or 2 * len(rows) > len(self.best)
        if total <= max_unsorted or not is_crowded:
            cumulative = self._passing(rows, factor, rule).flatten().cumsum(0, dtype=torch.int32)
            capacity = _CAPACITY_PER_PRIOR * len(rows) + _CAPACITY_PER_IMAGE * self.images
            fetched = fetch(nonzero_from_cumsum(cumulative, min(total, capacity)), cumulative[-1:])
            total = fetched.total
            if total <= capacity:
                return fetched
            if total <= max_unsorted:
                if total > MAX_CANDIDATES * self.images:
                    refuse_too_many()
                return fetch(nonzero_from_cumsum(cumulative, total))
        ranks = self._ranks(rows, factor, rule)
        if self.has_nan or (rule.rank_fused and rule.cls_thr >= 0):  # else failures rank last
            ranks = ranks.masked_fill(~self._passing(rows, factor, rule), -np.inf)
        segments = self._segments(priors)[:, None].expand(rows.shape).flatten()
        order, _ = segmented_argsort(ranks.flatten(), segments)
        return fetch(segment_heads(order, sizes, limits))

    def _passing(self, values: Tensor, factor: Tensor | None, rule: Rule) -> Tensor:
        """A mask that is exact for the class threshold, and a slight superset for the fused one."""
        if rule.fused_thr < 0:
            return values >= min_passing_value(rule.cls_thr, self.inclusive, rule.activated)
        margin = 1 - 1e-5 * max(1.0, rule.a + rule.b)
        is_passing = _fused(values, factor, rule) >= rule.fused_thr * margin - TINY
        return is_passing & ~values.isnan() if rule.a == 0 else is_passing  # NaN^0 is 1

    def _ranks(self, values: Tensor, factor: Tensor | None, rule: Rule) -> Tensor:
        if rule.rank_fused:
            return _fused(values, factor, rule)
        scores = _scores(values, rule)
        if rule.fused_thr < 0:
            return scores
        # A candidate that passes only by the rounding margin must not displace others.
        passes_exactly = passes(_fused(values, factor, rule), rule.fused_thr, self.inclusive)
        return scores.masked_fill(~passes_exactly, -1.0)

    def _priors(self, rule: Rule, in_order: bool) -> _Priors:
        """The priors that pass, or only their top-k if there are too many."""
        count, limits = int(self.counts.sum()), _topk_counts(self.counts, rule)
        if count <= limits.sum() + _MAX_HOST_SURPLUS * self.images:
            return _Priors(nonzero_from_cumsum(self.cumulative, count), None, self.counts)
        if rule.rank_fused not in self._rankings:
            passing = _Priors(nonzero_from_cumsum(self.cumulative, count), None, self.counts)
            uses_factor = rule.rank_fused or rule.fused_thr >= 0
            factor = (
                self.factor[passing.indices] if uses_factor and self.factor is not None else None
            )
            ranks = self._ranks(self.best[passing.indices], factor, rule)
            order, segments = segmented_argsort(ranks, self._segments(passing))
            self._rankings[rule.rank_fused] = passing.indices[order], segments
        indices, segments = (
            segment_heads(ranked, self.counts, limits) for ranked in self._rankings[rule.rank_fused]
        )
        # Ties between pairs go to the earlier prior.
        return _Priors(indices.sort().values if in_order else indices, segments, limits)

    def _segments(self, priors: _Priors) -> Tensor:
        if priors.segments is not None:
            return priors.segments
        return nonzero_from_cumsum(self.totals, len(priors.indices), out_int32=True)

    def _gather(self, priors: _Priors) -> tuple[Tensor, Tensor]:
        """The class values and the box predictions of the priors."""
        anchors = self.cls[0].shape[2]
        cells, anchor = (
            tensor_divmod(priors.indices, anchors) if anchors > 1 else (priors.indices, None)
        )
        stops = priors.counts.cumsum()[self.last_of_runs].tolist()
        rows, preds, first_cell = [], [], 0
        for cls, boxes, start, stop in zip(self.cls, self.preds, [0, *stops], stops):
            if stop > start:
                run_cells = cells[start:stop] - first_cell if first_cell else cells[start:stop]
                place = (
                    tensor_divmod(run_cells, cls.shape[1]) if self.images > 1 else (0, run_cells)
                )
                index = (*place, 0 if anchor is None else anchor[start:stop])
                rows.append(cls[index])
                preds.append(boxes[index])
            first_cell += self.images * cls.shape[1]
        return concat(rows).float().contiguous(), concat(preds).float()

    def _fetch(
        self,
        indices: Tensor,
        preds: Tensor,
        factor: Tensor | None,
        rows: Tensor,
        pairs: Tensor,
        total: Tensor | None = None,
    ) -> _Fetched:
        """Copy everything to the host at once. ``total`` counts the pairs that pass."""
        by_label = self.outputs.by_label
        if by_label is not None:
            row, label = tensor_divmod(pairs, rows.shape[1])
            by_label = by_label.detach().flatten(0, 1)[indices[row], label].float()
        parts = pairs, indices, rows.flatten()[pairs], preds, factor, by_label, total
        *arrays, count = download(parts)
        return _Fetched._make((*arrays, len(pairs) if count is None else int(count[0])))

    def _by_image(self, fetched: _Fetched, priors: _Priors, rule: Rule) -> list[Selected]:
        total = fetched.total
        rows, labels = np.divmod(fetched.pairs[:total], self.cls[0].shape[3])
        segments = np.arange(len(priors.counts)).repeat(priors.counts)[rows]
        within_level = fetched.indices[rows] - self.segment_starts[segments]
        places = np.stack((self.segment_levels[segments], within_level, labels), 1)
        values, preds = fetched.values[:total], fetched.preds.take(rows, 0)
        scores = np.stack((values, values if fetched.factor is None else fetched.factor[rows, 0]))
        if fetched.by_label is not None:
            preds = np.concatenate((preds, fetched.by_label[:total]), 1)
        images = self.segment_images[segments]
        if self.has_nan:
            images[np.isnan(scores[0])] = -1
        rows_by_image = (np.flatnonzero(images == image) for image in range(self.images))
        return [
            self._image(
                places.take(image_rows, 0),
                scores.take(image_rows, 1),
                preds.take(image_rows, 0),
                rule,
            )
            for image_rows in rows_by_image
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
    """The maximum over each prior's classes, which is NaN if any of them is."""
    if grid.shape[3] == 1:
        return grid
    if grid.stride(3) == 1:
        return grid.amax(3)
    # CUDA iterates in the order of the result, so that must match the memory layout.
    return grid.permute(0, 2, 3, 1).amax(2).transpose(1, 2)


def _best_classes(values: Tensor) -> tuple[Tensor, Tensor]:
    """Each prior's maximum ignoring NaNs (NaN if all are), and the first class that has it."""
    ordered = values.float().nan_to_num(-np.inf, np.inf)  # a true -inf becomes the lowest number
    index = ordered.max(-1, keepdim=True).indices
    return values.gather(-1, index)[..., 0], index[..., 0]


def _scores(values: Tensor, rule: Rule) -> Tensor:
    return values if rule.activated else sigmoid(values)


def _fused(values: Tensor, factor: Tensor | None, rule: Rule) -> Tensor:
    factors = _scores(factor, rule) if rule.b and factor is not None else None
    return power_product(_scores(values, rule), factors, (rule.a, rule.b))


def _topk_counts(counts: np.ndarray, rule: Rule) -> np.ndarray:
    """How many candidates of each segment the host needs."""
    return np.minimum(counts, rule.limit + _TOPK_MARGIN)
