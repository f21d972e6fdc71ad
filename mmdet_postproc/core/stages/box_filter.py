"""``min_bbox_size``, and dropping the candidates that have a NaN or an infinity."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping, Sequence

import numpy as np

from ..config import values
from ..config.describe import format_value
from ..instances import Instances, log_non_finite_once
from ..kernels.limit import usable_rows
from .base import Context, Stage, StageConfig, TensorContext


@dataclass(frozen=True, eq=False)
class BoxFilter(Stage):
    """Keeps the finite candidates whose width and height are both above ``min_size``."""

    min_size: float = -np.inf

    keys = ('min_bbox_size',)

    @classmethod
    def parse(cls, config: StageConfig) -> BoxFilter:
        value = config.test_cfg.get('min_bbox_size')
        size = values.number(f'{config.key}.min_bbox_size', -1 if value is None else value)
        return cls(size) if size > 0 or (size == 0 and config.head.drops_empty_boxes) else cls()

    def describe(self, names: Sequence[str]) -> dict[str, str]:
        return {'min_bbox_size': format_value(self.min_size)}

    def summary(self, names: Mapping[int, str]) -> dict[str, str]:
        return {} if self.min_size == -np.inf else super().summary(names)

    def apply(self, instances: Instances, context: Context) -> Instances:
        sizes = instances.boxes if instances.sizes is None else instances.sizes
        rows, all_finite = usable_rows(instances.boxes, instances.scores, sizes, self.min_size)
        if not all_finite:
            log_non_finite_once()
        return instances if len(rows) == len(instances.scores) else instances[rows]

    def apply_tensors(self, instances: Instances, context: TensorContext) -> Instances:
        """It also appends a padding row with a score of minus infinity, on which the stages up to
        suppression rely: a reduction fails on an empty tensor."""
        import torch

        from ..tensor_ops.rows import count, dropped, is_finite, take, true_rows, with_padding_row

        boxes = instances.boxes
        width, height = boxes[:, 2] - boxes[:, 0], boxes[:, 3] - boxes[:, 1]
        is_kept = is_finite(instances.scores) & is_finite(width) & is_finite(height)
        if self.min_size > -np.inf:
            is_kept = is_kept & (torch.min(width, height) > self.min_size)
        rows = true_rows(is_kept)
        boxes, scores, labels = map(
            with_padding_row, take(rows, boxes, instances.scores, instances.labels)
        )
        return Instances(boxes, dropped(scores, torch.arange(count(scores)) < count(rows)), labels)
