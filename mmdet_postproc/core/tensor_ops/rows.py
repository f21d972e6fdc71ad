"""Selecting rows. No count becomes a Python number, which a trace would record as a constant."""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np
import torch
from torch import Tensor

from ..config.traits import UNLIMITED
from ..instances import Instances
from .control import is_onnx, untraced


def count(values: Tensor) -> Tensor:
    """The number of rows, as a tensor."""
    return torch._shape_as_tensor(values)[0]


def at_most(number: Tensor, limit: int) -> Tensor:
    return (
        number if limit == UNLIMITED else torch.where(number < limit, number, torch.tensor(limit))
    )


def divide(numbers: Tensor, by: Tensor | int) -> tuple[Tensor, Tensor]:
    """``divmod`` of numbers that are not negative."""
    quotients = torch.div(numbers, by, rounding_mode='trunc')
    return quotients, numbers - quotients * by


def true_rows(mask: Tensor) -> Tensor:
    return mask.nonzero().reshape(-1)


def take(rows: Tensor, *columns: Any) -> list[Any]:
    """These rows of each tensor. A column that is None stays None."""
    return [None if column is None else column.index_select(0, rows) for column in columns]


def take_instances(instances: Instances, rows: Tensor) -> Instances:
    """``instances[rows]`` for tensor columns."""
    return Instances(
        **{name: column.index_select(0, rows) for name, column in instances.columns.items()}
    )


def best_rows(scores: Tensor, limit: int = UNLIMITED, best_first: bool = True) -> Tensor:
    """The rows of the ``limit`` highest scores. Of equal ones the earlier wins."""
    if is_onnx():  # ONNX's TopK guarantees that, and torch's does not
        return scores.topk(at_most(count(scores), limit), sorted=best_first)[1]
    return scores.sort(stable=True, dim=0, descending=True)[1][:limit]


def best_in_order(scores: Tensor, limit: int) -> Tensor:
    """The rows of the ``limit`` highest scores, in their original order."""
    rows = best_rows(scores, limit, best_first=False)
    return true_rows(torch.zeros_like(scores).scatter(0, rows, 1.0))


def is_finite(values: Tensor) -> Tensor:
    return values.abs() < math.inf


def dropped(scores: Tensor, keep: Tensor) -> Tensor:
    """Set the scores outside ``keep`` to minus infinity, which marks a dropped candidate."""
    return torch.where(keep, scores, torch.tensor(-math.inf))


def for_class(table: np.ndarray | Sequence[float], labels: Tensor) -> Tensor:
    """Each label's entry in a table that has one for each class, or one for them all."""
    entries = torch.tensor(table, dtype=torch.float32)
    return entries.index_select(0, labels) if len(table) > 1 else entries


def with_padding_row(values: Tensor) -> Tensor:
    """Append a row of zeros, because reductions and decoders fail on empty tensors."""
    with untraced():
        padding = values.new_zeros(1, *values.shape[1:])
    return torch.cat((values, padding))


def rank_in_class(labels: Tensor) -> Tensor:
    """(n,) float32: how many earlier rows have the same label."""
    labels = with_padding_row(labels).float()
    order = best_rows(labels)
    in_order = labels.index_select(0, order)
    is_first = in_order != torch.cat((torch.tensor([-1.0]), in_order[:-1]))
    starts = true_rows(is_first).index_select(0, is_first.long().cumsum(0) - 1)
    return labels.scatter(0, order, (torch.arange(count(order)) - starts).float())[:-1]
