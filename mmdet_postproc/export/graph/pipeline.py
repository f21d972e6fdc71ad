"""The stages that follow decoding, for one image, in the order of ``core.pipeline``."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from ...core.fuse import power_product
from ...core.options.settings import UNLIMITED, Stages
from ...core.score_map import ScoreMap
from .rows import (
    best_in_order,
    best_rows,
    count,
    dropped,
    for_class,
    is_finite,
    take,
    true_rows,
    with_spare,
)
from .suppress import rescored, suppressed, voted


def run(
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor,
    factors: Tensor | None,
    stages: Stages,
    classes: int,
    image_size: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """The boxes, scores and labels of the detections, by falling score.

    ``image_size`` is width and height, in the boxes' pixels.
    """
    if stages.max_candidates != UNLIMITED:
        strength = scores if factors is None else scores * factors
        rows = best_in_order(dropped(strength, is_finite(strength)), stages.max_candidates)
        boxes, scores, labels, factors = take(rows, boxes, scores, labels, factors)
    assert stages.fusion.exponents is not None
    scores = power_product(scores, factors, stages.fusion.exponents)
    width, height = boxes[:, 2] - boxes[:, 0], boxes[:, 3] - boxes[:, 1]
    usable = is_finite(scores) & is_finite(width) & is_finite(height)
    if stages.min_bbox_size is not None:
        usable = usable & (torch.min(width, height) > stages.min_bbox_size)
    rows = true_rows(usable)
    boxes, scores, labels = map(with_spare, take(rows, boxes, scores, labels))
    scores = dropped(scores, torch.arange(count(scores)) < count(rows))

    if stages.consensus:
        scores = rescored(boxes, scores, labels, stages.consensus)
    final = suppressed(boxes, scores, labels, stages, classes)
    kept = _within_limits(final, labels, stages)
    if stages.voting is None:
        boxes = boxes.index_select(0, kept)
    else:
        boxes = voted(with_spare(kept), boxes, scores, labels, stages.voting)[:-1]
    final, labels = take(kept, final, labels)
    if stages.box_correction is not None:
        boxes = _corrected(boxes, labels, stages.box_correction, image_size)
    return boxes, _calibrated(final, stages.calibration) if stages.calibration else final, labels


def _within_limits(scores: Tensor, labels: Tensor, stages: Stages) -> Tensor:
    """The rows that leave, best first."""
    conf_thr, caps, max_per_img = stages.uncalibrated_limits
    rows = true_rows(scores > -math.inf)
    max_num = UNLIMITED if stages.suppression is None else stages.suppression.max_num
    rows = rows.index_select(0, best_rows(scores.index_select(0, rows), max_num))
    scores, labels = take(rows, scores, labels)
    leaves = scores >= for_class(conf_thr, labels)
    if len(caps):
        leaves = leaves & (_rank_in_class(labels) < for_class(caps, labels))
    return rows.index_select(0, true_rows(leaves)[:max_per_img])


def _rank_in_class(labels: Tensor) -> Tensor:
    """How many earlier rows have the same label."""
    labels = with_spare(labels).float()
    order = best_rows(labels)
    in_order = labels.index_select(0, order)
    is_first = in_order != torch.cat((torch.tensor([-1.0]), in_order[:-1]))
    starts = true_rows(is_first).index_select(0, is_first.long().cumsum(0) - 1)
    return labels.scatter(0, order, (torch.arange(count(order)) - starts).float())[:-1]


def _corrected(boxes: Tensor, labels: Tensor, shares: np.ndarray, image_size: Tensor) -> Tensor:
    boxes, labels = with_spare(boxes), with_spare(labels)
    moved = boxes + for_class(shares, labels) * (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
    moved = torch.max(moved, boxes.clamp(max=0))
    return torch.min(moved, torch.max(boxes, image_size.repeat(2)))[:-1]


def _calibrated(scores: Tensor, mapping: ScoreMap) -> Tensor:
    """Follow the line that each score lies on, of which the first and the last have no end."""
    slopes = np.concatenate(([1], np.diff(mapping.new) / np.diff(mapping.old), [1]))
    old, new = (np.concatenate((ends[:1], ends)) for ends in (mapping.old, mapping.new))
    line = (with_spare(scores)[:, None] > torch.tensor(mapping.old).float()).long().sum(1)[:-1]
    return for_class(new, line) + (scores - for_class(old, line)) * for_class(slopes, line)
