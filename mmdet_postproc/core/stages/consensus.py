"""``postproc.consensus``: rescoring each candidate by how many of its neighbours agree with it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Mapping, Sequence

import numpy as np

from ..config import values
from ..instances import Instances
from ..kernels.consensus import HALF_SUPPORT, MIN_IOU, support
from .base import (
    Context,
    Stage,
    StageConfig,
    TensorContext,
    check_pair_budget,
    pair_budget,
    require_axis_aligned,
)
from .fusion import power_product

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class Consensus(Stage):
    """The new score is score^(1 - weight) * support^weight. docs/methods.md defines the support."""

    weight: float

    keys = ('consensus',)
    uses_lower_scored_boxes = True

    @classmethod
    def parse(cls, config: StageConfig) -> Consensus | None:
        weight = values.fraction(*config.option('consensus', 0))
        return cls(weight) if weight else None

    def describe(self, names: Sequence[str]) -> dict[str, str]:
        return {'consensus': f'{self.weight:g}'}

    def summary(self, names: Mapping[int, str]) -> dict[str, str]:
        return {'consensus': f'consensus {self.weight:g}, which favours boxes that many agree on'}

    def apply(self, instances: Instances, context: Context) -> Instances:
        if len(instances) == 0:
            return instances
        require_axis_aligned(instances, 'consensus')
        scores, budget = np.maximum(instances.scores, 0), pair_budget()
        supports = support(instances.boxes, scores, instances.labels, budget)
        check_pair_budget(budget)
        return instances.replace(
            scores=power_product(scores, supports, (1 - self.weight, self.weight))
        )

    def apply_tensors(self, instances: Instances, context: TensorContext) -> Instances:
        import torch

        from ..tensor_ops.overlap import BoxColumns, over_neighbours
        from ..tensor_ops.rows import dropped

        def agreement(ious: Tensor, scores: Tensor, *_: Tensor) -> Tensor:
            return (ious - MIN_IOU).relu() @ scores / (1 - MIN_IOU)

        boxes, scores = BoxColumns.of(instances.boxes, instances.labels), instances.scores.relu()
        # A box agrees with itself, also one that has no area to overlap with.
        total = torch.max(over_neighbours(agreement, boxes, boxes, scores[:, None])[:, 0], scores)
        supports = total / (total + HALF_SUPPORT)
        scores = power_product(scores, supports, (1 - self.weight, self.weight))
        return instances.replace(scores=dropped(scores, instances.scores > -math.inf))
