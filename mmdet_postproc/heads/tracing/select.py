"""Activate -> ``score_thr`` -> ``nms_pre``, as in ``core.select``.

Scores rise with the class value, so a level's best ``nms_pre`` candidates all lie in the
``nms_pre`` priors with the best top class. The maps are read once, and only those priors in full.
"""

from __future__ import annotations

import math
from typing import Any, Callable, NamedTuple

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


class Map(NamedTuple):
    """One output at one level. It is only ever viewed as (batch, anchors, channels, cells)."""

    flat: Tensor
    cells: Tensor
    anchors: int
    channels: int

    @classmethod
    def of(cls, values: Tensor) -> Map:
        with untraced():
            _, anchors, channels, _ = values.shape
        return cls(values.reshape(-1), torch._shape_as_tensor(values)[3], anchors, channels)

    def rows(self, image: Tensor, priors: Tensor) -> Tensor:
        """(n, channels). Taking the image's own slice first would copy all of it."""
        cell, anchor = divide(priors, self.anchors)
        first = (anchor + image * self.anchors) * (self.channels * self.cells) + cell
        places = first[:, None] + torch.arange(self.channels) * self.cells
        return self.flat.gather(0, places.reshape(-1)).reshape(-1, self.channels)


class Level(NamedTuple):
    best: Tensor  # (batch, priors): each prior's largest class value
    cls: Map
    preds: Map
    factor: Map | None
    by_label: Tensor | None  # (batch * priors * classes, k)


class Chosen(NamedTuple):
    """Pairs of a prior and a class, of one level."""

    priors: Tensor
    labels: Tensor
    scores: Tensor
    factors: Tensor | None
    ranked: Tensor


def levels_of(outputs: Outputs) -> list[Level]:
    """The work that a batch shares."""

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
        factor = outputs.factor and Map.of(values(outputs.factor))
        by_label = (
            None if outputs.by_label is None else outputs.by_label.flatten(0, 2).float().cpu()
        )
        return Level(best, Map.of(cls), Map.of(values(outputs.preds)), factor, by_label)

    return list(map(level, range(len(outputs.cls.levels))))


def _sigmoid(logits: Tensor) -> Tensor:
    """ONNX Runtime's own is off by 1e-7 whatever the score, which reorders the low ones."""
    return 1 / (1 + (-logits).exp())


class Selector:
    def __init__(self, options: Options, activation: Any, own_factors: bool = False) -> None:
        self.selection, fusion = options.selection, options.stages.fusion
        assert fusion.exponents is not None
        self.exponents = _, b = fusion.exponents
        self.uses_fused = 'fused' in (self.selection.threshold_on, self.selection.topk_on)
        self.activate = _sigmoid if activation == 'sigmoid' else lambda scores: scores
        self.activate_factor = self.activate if activation == 'none' else _sigmoid
        # A head's own scores and factors may leave 0..1, and then nothing bounds their fusion.
        self.is_bounded = not ((activation == 'none' or own_factors) and self.uses_fused and b)
        floor = 0.999 * scan_rule(self.selection, fusion, False, True).cls_floor
        if floor <= 0 or not self.is_bounded:
            self.floor = -math.inf
        else:
            self.floor = math.log(floor / (1 - floor)) if activation == 'sigmoid' else floor

    def judge(self, scores: Tensor, factors: Tensor | None) -> tuple[Tensor, Tensor]:
        """The rows that pass every floor, and the scores that rank them."""
        selection, by_kind = self.selection, dict(cls=scores)
        if self.uses_fused:
            by_kind['fused'] = power_product(scores, factors, self.exponents)
        passing = passes(by_kind[selection.threshold_on], selection.score_thr, selection.inclusive)
        if self.uses_fused:
            passing = passing & is_finite(by_kind['fused'])
        if factors is not None:  # it is not NaN, at least
            passing = passing & (factors == factors)
            if selection.factor_thr is not None:
                passing = passing & (factors >= selection.factor_thr)
        rows = true_rows(passing)
        return rows, by_kind[selection.topk_on].index_select(0, rows)

    def of_level(
        self, level: Level, image: Tensor, decoded_factors: Callable[[Tensor], Tensor] | None
    ) -> Chosen:
        """By falling rank. ``decoded_factors`` gives those of some priors, if no map does."""
        selection, best = self.selection, level.best.index_select(0, image[None]).reshape(-1)
        priors, factors = true_rows(best > self.floor), None
        if level.factor is not None:
            factors = self.activate_factor(level.factor.rows(image, priors).reshape(-1))
        elif decoded_factors is not None and self.uses_fused:
            factors = decoded_factors(priors)
        by_priors = selection.topk_scope == 'priors'
        if self.is_bounded or by_priors:
            rows, ranked = self.judge(self.activate(best.index_select(0, priors)), factors)
            if selection.nms_pre != UNLIMITED:
                rows = rows.index_select(0, best_in_order(ranked, selection.nms_pre))
            priors, factors = take(rows, priors, factors)

        values = level.cls.rows(image, priors)
        if selection.multi_label:
            pairs = true_rows(values.reshape(-1) > self.floor)
            rows, labels = divide(pairs, level.cls.channels)
            values, (priors, factors) = (
                values.reshape(-1).gather(0, pairs),
                take(rows, priors, factors),
            )
        else:
            values, labels = (column[:-1] for column in with_padding_row(values).max(1))
        scores = self.activate(values)
        rows, ranked = self.judge(scores, factors)
        order = best_rows(ranked, UNLIMITED if by_priors else selection.nms_pre)
        columns = take(rows.index_select(0, order), priors, labels, scores, factors)
        return Chosen._make((*columns, ranked.index_select(0, order)))
