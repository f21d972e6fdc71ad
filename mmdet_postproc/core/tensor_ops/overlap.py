"""IoU on tensors, and reductions over all overlapping pairs in bounded memory."""

from __future__ import annotations

from typing import Callable, NamedTuple

import torch
from torch import Tensor

from .control import repeat
from .rows import best_rows, count, take, true_rows

#: The number of boxes that are compared with their neighbours in one step.
_CHUNK = 96


class BoxColumns(NamedTuple):
    """A tensor for each column, which runtimes handle much faster than rows of four."""

    x1: Tensor
    y1: Tensor
    x2: Tensor
    y2: Tensor
    area: Tensor
    group: Tensor

    @classmethod
    def of(cls, boxes: Tensor, groups: Tensor, offset: int = 0) -> BoxColumns:
        x1, y1, x2, y2 = (boxes[:, column] for column in range(4))
        x2, y2 = (x2 + offset, y2 + offset) if offset else (x2, y2)
        area = (x2 - x1).relu() * (y2 - y1).relu()
        # A box without area has no intersection, and an area of 1 avoids a division by zero.
        return cls(x1, y1, x2, y2, area + (area == 0).float(), groups.float())

    def at(self, rows: Tensor) -> BoxColumns:
        return BoxColumns(*take(rows, *self))


def overlap(a: BoxColumns, b: BoxColumns, metric: str = 'iou') -> Tensor:
    """A value in 0..1, which is 0 across groups. The columns of the two broadcast."""
    width = (torch.min(a.x2, b.x2) - torch.max(a.x1, b.x1)).relu()
    height = (torch.min(a.y2, b.y2) - torch.max(a.y1, b.y1)).relu()
    intersection = width * height * (a.group == b.group).float()
    if metric == 'ios':
        return intersection / torch.min(a.area, b.area)
    iou = intersection / (a.area + b.area - intersection)
    if metric == 'iou':
        return iou
    dx, dy = ((a.x1 - b.x1) + (a.x2 - b.x2)) * 0.5, ((a.y1 - b.y1) + (a.y2 - b.y2)) * 0.5
    width = torch.max(a.x2, b.x2) - torch.min(a.x1, b.x1)
    height = torch.max(a.y2, b.y2) - torch.min(a.y1, b.y1)
    return (iou - (dx * dx + dy * dy) / (width * width + height * height).clamp(min=1e-30)).relu()


def over_neighbours(
    reduce: Callable[..., Tensor], boxes: BoxColumns, others: BoxColumns, values: Tensor
) -> Tensor:
    """For each box, a row of ``reduce(ious, values, rows, other_rows)``, as wide as ``values``.

    ``values`` has a row for each of ``others``. Each step takes a chunk of nearby boxes and the
    others that may overlap it. The last of ``others`` is always included, so that none is empty.
    """

    def step(inputs: tuple, start: Tensor, result: Tensor) -> tuple:
        boxes, others, values, order = inputs
        rows = order[start : start + _CHUNK]
        chunk = boxes.at(rows)
        near = (others.group > chunk.group.min() - 1) & (others.group < chunk.group.max() + 1)
        near = true_rows(near & (others.x1 < chunk.x2.max()) & (others.x2 > chunk.x1.min()))
        near = torch.cat((near, count(values)[None] - 1))
        ious = overlap(BoxColumns(*(column[:, None] for column in chunk)), others.at(near))
        reduced = reduce(ious, values.index_select(0, near), rows, near)
        result = result.scatter(0, rows[:, None].expand_as(reduced), reduced)
        return start + _CHUNK < count(order), start + _CHUNK, result

    order = best_rows(boxes.group + boxes.x1 / (2 * boxes.x1.abs().max() + 1))
    result = torch.zeros_like(boxes.x1)[:, None] * torch.zeros(int(values.shape[1]))
    return repeat(step, (torch.tensor(0), result), (boxes, others, values, order))[1]
