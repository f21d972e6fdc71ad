"""``postproc.box_correction``: moving each side of a box by a fraction of its width or height."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping, Sequence

import numpy as np

from ..config import values
from ..config.describe import format_value
from ..instances import Instances
from .base import Context, Stage, StageConfig, TensorContext, UnderTTA, require_axis_aligned

#: Two sides that both move inwards by this much meet, and do not cross.
MAX_OFFSET_FRACTION = 0.5


@dataclass(frozen=True, eq=False)
class BoxCorrection(Stage):
    """Shifts each side of a box, without moving it (farther) outside the image."""

    #: (classes, 4) float32, or (1, 4) for all classes: the fractions to add to x1, y1, x2, y2.
    offsets: np.ndarray

    keys = per_class_keys = ('box_correction',)
    under_tta = UnderTTA.MERGED
    moves_boxes = 'box_correction'

    @classmethod
    def parse(cls, config: StageConfig) -> BoxCorrection | None:
        key, value = config.option('box_correction')
        if value is None:
            return None
        if is_one_correction(value):
            rows = [_four_fractions(key, value)]
        else:
            rows = config.classes.table(key, value, _four_fractions, [0.0] * 4)
        return cls(np.array(rows, np.float32)) if np.any(rows) else None

    def describe(self, names: Sequence[str]) -> dict[str, str]:
        return {'box_correction': format_value(self.offsets, names)}

    def summary(self, names: Mapping[int, str]) -> dict[str, str]:
        largest = abs(self.offsets).max()
        return {
            'box_correction': f'sides of boxes moved by up to {largest:.1%}, to fit your labels'
        }

    def lost_in_stock_tta(self, merge_decays: bool) -> list[str]:
        return ['box_correction']  # a flipped view's would be mirrored

    @property
    def indexes_by_label(self) -> bool:
        return len(self.offsets) > 1

    def apply(self, instances: Instances, context: Context) -> Instances:
        require_axis_aligned(instances, 'box_correction')
        boxes, size = instances.boxes, instances.geometry.image_size
        offsets = self.offsets[instances.labels] if self.indexes_by_label else self.offsets
        moved = np.maximum(boxes + offsets * side_lengths(boxes), np.minimum(boxes, 0))
        if size is not None:
            moved = np.minimum(moved, np.maximum(boxes, np.concatenate((size, size))))
        return instances.replace(boxes=moved)

    def apply_tensors(self, instances: Instances, context: TensorContext) -> Instances:
        import torch

        from ..tensor_ops.rows import for_class, with_padding_row

        boxes, labels = with_padding_row(instances.boxes), with_padding_row(instances.labels)
        moved = boxes + for_class(self.offsets, labels) * (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
        moved = torch.max(moved, boxes.clamp(max=0))
        moved = torch.min(moved, torch.max(boxes, context.image_size.repeat(2)))
        return instances.replace(boxes=moved[:-1])


def side_lengths(boxes: np.ndarray) -> np.ndarray:
    """(n, 4) width, height, width, height: what each side's offset is a fraction of."""
    sizes = boxes[:, 2:] - boxes[:, :2]
    return np.concatenate((sizes, sizes), 1)


def is_one_correction(value: object) -> bool:
    """Whether a ``box_correction`` is a single one for all classes, not a per-class list."""
    return values.is_sequence(value) and not any(map(values.is_sequence, value))


def _four_fractions(key: str, value: object) -> list[float]:
    if not (values.is_sequence(value) and len(value) == 4):
        allowed = 'expected four fractions of the width and height, for x1, y1, x2 and y2'
        values.refuse(key, value, allowed)
    return [values.number(key, item, -MAX_OFFSET_FRACTION, MAX_OFFSET_FRACTION) for item in value]
