"""Activation, ``score_thr`` and ``nms_pre`` as tensor operations, matching ``core.select``.

Activations are monotonic, so a level's top ``nms_pre`` candidates all belong to the ``nms_pre``
priors with the highest maximum over classes. Only those priors' rows are gathered in full.
"""

from __future__ import annotations

import math
from typing import Callable, NamedTuple

import torch
from torch import Tensor

from ...core.config.traits import UNLIMITED
from ...core.options import Options
from ...core.select import Field, Outputs
from ...core.select.exact import passes
from ...core.select.rule import scan_rule
from ...core.stages.fusion import power_product
from ...core.tensor_ops.control import untraced
from ...core.tensor_ops.rows import (
    best_in_order,
    best_rows,
    divide,
    is_finite,
    take,
    true_rows,
    with_padding_row,
)
from ..family import Activation


class FlatMap(NamedTuple):
    """One output at one level, flattened from (batch, anchors, channels, cells)."""

    flat: Tensor
    cells: Tensor
    anchors: int
    channels: int

    @classmethod
    def of(cls, values: Tensor) -> FlatMap:
        with untraced():
            _, anchors, channels, _ = values.shape
        return cls(values.reshape(-1), torch._shape_as_tensor(values)[3], anchors, channels)

    def rows(self, image: Tensor, priors: Tensor) -> Tensor:
        """Gather (n, channels). Slicing out the image first would copy its whole map."""
        cell, anchor = divide(priors, self.anchors)
        first = (anchor + image * self.anchors) * (self.channels * self.cells) + cell
        indices = first[:, None] + torch.arange(self.channels) * self.cells
        return self.flat.gather(0, indices.reshape(-1)).reshape(-1, self.channels)


class Level(NamedTuple):
    best: Tensor  # (batch, priors): each prior's largest class value
    cls: FlatMap
    preds: FlatMap
    factor: FlatMap | None
    by_label: Tensor | None  # (batch * priors * classes, k)


class LevelCandidates(NamedTuple):
    """The selected (prior, class) pairs of one level."""

    priors: Tensor
    labels: Tensor
    scores: Tensor
    factors: Tensor | None
    ranked: Tensor


def levels_of(outputs: Outputs) -> list[Level]:
    """Flatten the maps and compute each prior's maximum class value, once per batch."""

    def level(index: int) -> Level:
        with untraced():
            anchors = outputs.anchors(index)

        def values(field: Field) -> Tensor:
            return field.grid(index, anchors).float().cpu().permute(0, 2, 3, 1)

        cls = values(outputs.cls)
        if outputs.activation not in ('sigmoid', 'none'):  # it needs a prior's whole row
            rows = cls.transpose(2, 3)
            scores = outputs.scores_of(rows.reshape(-1, int(rows.shape[3])))
            cls = scores.reshape(*rows.shape[:3], int(scores.shape[1])).transpose(2, 3)
        best = cls.max(2)[0].transpose(1, 2).flatten(1)
        factor = outputs.factor and FlatMap.of(values(outputs.factor))
        by_label = (
            None if outputs.by_label is None else outputs.by_label.flatten(0, 2).float().cpu()
        )
        return Level(best, FlatMap.of(cls), FlatMap.of(values(outputs.preds)), factor, by_label)

    return list(map(level, range(len(outputs.cls.levels))))


def _sigmoid(logits: Tensor) -> Tensor:
    """ONNX Runtime's sigmoid has an absolute error of 1e-7, which reorders low scores."""
    return 1 / (1 + (-logits).exp())


class Selector:
    """Selects the candidates of one level with traceable operations."""

    def __init__(
        self, options: Options, activation: Activation, custom_factors: bool = False
    ) -> None:
        self.selection, fusion = options.selection, options.stages.fusion
        assert fusion.exponents is not None
        self.exponents = _, factor_exponent = fusion.exponents
        self.uses_fused = 'fused' in (self.selection.threshold_on, self.selection.topk_on)
        self.activate = _sigmoid if activation == 'sigmoid' else lambda scores: scores
        self.activate_factor = self.activate if activation == 'none' else _sigmoid
        # Custom scores and factors may fall outside 0..1, so their fused score has no bound.
        self.is_bounded = not (
            (activation == 'none' or custom_factors) and self.uses_fused and factor_exponent
        )
        threshold = 0.999 * scan_rule(self.selection, fusion, False, True).cls_thr
        if threshold <= 0 or not self.is_bounded:
            self.threshold = -math.inf
        else:
            self.threshold = (
                math.log(threshold / (1 - threshold)) if activation == 'sigmoid' else threshold
            )

    def apply_thresholds(self, scores: Tensor, factors: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the rows that pass every threshold, and their scores for ranking."""
        selection, by_kind = self.selection, dict(cls=scores)
        if self.uses_fused:
            by_kind['fused'] = power_product(scores, factors, self.exponents)
        passing = passes(by_kind[selection.threshold_on], selection.score_thr, selection.inclusive)
        if self.uses_fused:
            passing = passing & is_finite(by_kind['fused'])
        if factors is not None:
            passing = passing & (factors == factors)  # drops NaN
            if selection.factor_thr is not None:
                passing = passing & (factors >= selection.factor_thr)
        rows = true_rows(passing)
        return rows, by_kind[selection.topk_on].index_select(0, rows)

    def of_level(
        self, level: Level, image: Tensor, decoded_factors: Callable[[Tensor], Tensor] | None
    ) -> LevelCandidates:
        """Select in descending order of rank.

        ``decoded_factors`` computes the score factors of given priors, for heads without a factor
        map.
        """
        selection, best = self.selection, level.best.index_select(0, image[None]).reshape(-1)
        priors, factors = true_rows(best > self.threshold), None
        if level.factor is not None:
            factors = self.activate_factor(level.factor.rows(image, priors).reshape(-1))
        elif decoded_factors is not None and self.uses_fused:
            factors = decoded_factors(priors)
        by_priors = selection.topk_scope == 'priors'
        if self.is_bounded or by_priors:
            rows, ranked = self.apply_thresholds(
                self.activate(best.index_select(0, priors)), factors
            )
            if selection.nms_pre != UNLIMITED:
                rows = rows.index_select(0, best_in_order(ranked, selection.nms_pre))
            priors, factors = take(rows, priors, factors)

        values = level.cls.rows(image, priors)
        if selection.multi_label:
            pairs = true_rows(values.reshape(-1) > self.threshold)
            rows, labels = divide(pairs, level.cls.channels)
            values = values.reshape(-1).gather(0, pairs)
            priors, factors = take(rows, priors, factors)
        else:
            values, labels = (column[:-1] for column in with_padding_row(values).max(1))
        scores = self.activate(values)
        rows, ranked = self.apply_thresholds(scores, factors)
        order = best_rows(ranked, UNLIMITED if by_priors else selection.nms_pre)
        columns = take(rows.index_select(0, order), priors, labels, scores, factors)
        return LevelCandidates._make((*columns, ranked.index_select(0, order)))
