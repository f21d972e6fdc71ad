"""Running the stages on one image. Heads, views, the tuner and ensembles all call this."""

from __future__ import annotations

from typing import TYPE_CHECKING, Sequence

import numpy as np

from ..errors import InputError
from .instances import Instances
from .stages.base import Context, TensorContext
from .stages.order import Stages

if TYPE_CHECKING:
    import torch


def run(
    candidates: Instances,
    stages: Stages,
    with_nms: bool = True,
    weights: Sequence[float] | None = None,
    device: str | torch.device = 'cpu',
) -> Instances:
    """Turn one image's candidates into detections.

    Args:
        candidates: The decoded boxes, with their scores before fusion.
        stages: What to run on them.
        with_nms: False stops before suppression, and keeps the candidates' order.
        weights: One for each view or model that ``candidates.sources`` names.
        device: Where mmcv's own methods run.

    Returns:
        The detections by descending score, with all the candidates' columns and their ``indices``.
    """
    candidates.check(weights)
    before, from_suppression = stages.phases
    instances = candidates.replace(indices=np.arange(len(candidates.scores)))
    context = Context(instances, stages.limit_tables, weights, device)
    for stage in before:
        instances = stage.apply(instances, context)
    if not with_nms or len(instances.scores) == 0:
        return instances
    if stages.label_bound is not None:
        _check_labels(instances.labels, stages.label_bound)
    context = Context(instances, stages.limit_tables, weights, device)
    for stage in from_suppression:
        instances = stage.apply(instances, context)
    return instances


def run_tensors(
    candidates: Instances, stages: Stages, num_classes: int, image_size: torch.Tensor
) -> Instances:
    """``run`` on tensor columns, in operations that a trace can record for any input.

    Args:
        candidates: Boxes, scores, labels and perhaps factors.
        stages: None of them may be ``unexportable``.
        num_classes: All labels are below it.
        image_size: (2,) float32 width and height of the image, in the boxes' pixels.
    """
    instances = candidates
    for phase in stages.phases:
        context = TensorContext(instances, stages.limit_tables, num_classes, image_size)
        for stage in phase:
            instances = stage.apply_tensors(instances, context)
    return instances


def _check_labels(labels: np.ndarray, bound: int) -> None:
    if not 0 <= labels.min() <= labels.max() < bound:
        raise InputError(
            f'per-class options need labels from 0 to {bound - 1}, '
            f'but these run from {labels.min()} to {labels.max()}'
        )
