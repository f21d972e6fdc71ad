"""Merging the detections of an image's views."""

from __future__ import annotations

from typing import TYPE_CHECKING, Sequence

from ..core import pipeline
from ..core.instances import Instances, pool
from ..core.stages.order import Stages

if TYPE_CHECKING:
    import torch


def merge_views(
    views: Sequence[Instances], stages: Stages, device: str | torch.device = 'cpu'
) -> Instances:
    """Map each view's detections to the original image, and merge them.

    Args:
        views: The detections of each view, with its geometry. All views have the same weight.
        stages: ``ViewPlan.merged``.
        device: The device for suppression methods that mmcv implements.

    Returns:
        The detections in the original image. Their ``indices`` refer to the concatenated views.
    """
    pooled = pool([view.in_original_image() for view in views])
    return pipeline.run(pooled, stages, True, [1.0] * len(views), device)
