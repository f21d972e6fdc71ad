"""Suppression on tensors. The last candidate is a padding row, with no area and no score."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from ...config.per_class import Classes
from ...config.traits import UNLIMITED
from ...instances import Instances
from ...tensor_ops.control import is_onnx, repeat, untraced
from ...tensor_ops.overlap import BoxColumns, over_neighbours, overlap
from ...tensor_ops.rows import best_rows, count, dropped, for_class, take
from ..base import LimitTables, TensorContext
from ..limits import Limits
from .arrays import greedy_nms
from .config import Method, parse_nms


def final_scores(
    instances: Instances, method: Method, class_groups: np.ndarray | None, context: TensorContext
) -> Tensor:
    """(n,) each candidate's score after suppression, or minus infinity if it is removed.

    A candidate that the limits would drop may be removed too.
    """
    boxes, scores, labels, limits = (
        instances.boxes,
        instances.scores,
        instances.labels,
        context.limits,
    )
    groups, classes = labels, context.num_classes
    if method.class_agnostic:
        groups, classes = torch.zeros_like(labels), 1
    elif class_groups is not None:
        groups = torch.tensor(class_groups).index_select(0, labels)
    mixes_classes = groups is not labels
    params = method.params
    if method.type == 'matrix_nms':
        scores = _matrix(BoxColumns.of(boxes, groups), scores, params['kernel'], params['sigma'])
        return dropped(scores, scores >= params['min_score'])

    if method.type == 'soft_nms':
        scores = dropped(scores, scores >= params['min_score'])
    elif params['score_threshold'] > 0:  # mmcv keeps only the scores above it
        scores = dropped(scores, scores > params['score_threshold'])
    box_columns = BoxColumns.of(boxes, groups, params['offset'])
    is_plain = method.type == 'nms' and params['metric'] == 'iou'
    if is_plain and len(set(params['iou_threshold'])) == 1 and is_onnx():
        max_per_group = method.max_num
        if not (_has_class_limits(limits) and mixes_classes):
            max_per_group = min(max_per_group, limits.max_per_img)
        return _by_operator(box_columns, scores, method, max_per_group, classes)
    return _greedy(box_columns, scores, labels, method, limits, mixes_classes)


def _matrix(boxes: BoxColumns, scores: Tensor, kernel: str, sigma: float) -> Tensor:
    def with_better(ious: Tensor, values: Tensor, rows: Tensor, others: Tensor) -> Tensor:
        return ious * (values[:, 0] < rows[:, None].float()).float()

    def max_iou(*pairs: Tensor) -> Tensor:
        return with_better(*pairs).max(1, keepdim=True)[0]

    def worst_decay(ious: Tensor, values: Tensor, *rows: Tensor) -> Tensor:
        ious, compensate_iou = with_better(ious, values, *rows), values[:, 1]
        if kernel == 'gaussian':
            return (
                (ious * ious - compensate_iou * compensate_iou)
                .max(1, keepdim=True)[0]
                .expand(-1, 2)
            )
        ratios = torch.where(
            compensate_iou < 1, (1 - ious) / (1 - compensate_iou), torch.tensor(1.0)
        )
        return ratios.min(1, keepdim=True)[0].expand(-1, 2)

    order = best_rows(scores)
    boxes, ranks = boxes.at(order), torch.arange(count(order))[:, None].float()
    compensate_iou = over_neighbours(max_iou, boxes, boxes, ranks)
    worst = over_neighbours(worst_decay, boxes, boxes, torch.cat((ranks, compensate_iou), 1))[:, 0]
    decay = (worst * -sigma).exp() if kernel == 'gaussian' else worst
    return dropped(scores * scores.scatter(0, order, decay), scores > -math.inf)


def _has_class_limits(limits: LimitTables) -> bool:
    """Whether a detection may be cut while a worse one is still kept."""
    return len(limits.max_per_class) > 0 or len(limits.conf_thr) > 1


def _greedy(
    boxes: BoxColumns,
    scores: Tensor,
    labels: Tensor,
    method: Method,
    limits: LimitTables,
    mixes_classes: bool,
) -> Tensor:
    """Keep the best box, decay those that it overlaps, and repeat until no more can be kept."""
    params, (conf_thr, caps, max_per_img) = method.params, limits
    decay, has_class_limits = params.get('method', 'hard'), _has_class_limits(limits)
    min_score = max(params.get('min_score', np.finfo(np.float32).min), float(conf_thr.min()))
    # A box that cannot be kept still counts for `max_num`, and decays other classes of its group.
    drops_early = method.max_num == UNLIMITED and not mixes_classes

    def step(
        inputs: tuple, current: Tensor, done_mask: Tensor, final: Tensor, *counts: Tensor
    ) -> tuple:
        """``done_mask`` is minus infinity for processed or dropped boxes, and 0 for the rest."""
        (boxes, labels, thresholds, min_scores), (steps_left, slots_left, class_slots) = (
            inputs,
            counts,
        )
        score, best = (current + done_mask).max(0, keepdim=True)
        # When no box is left, `best` is one that was already processed.
        final = final.scatter(0, best, torch.max(score, final.index_select(0, best)))
        done_mask = done_mask.scatter(0, best, torch.tensor([-math.inf]))
        iou = overlap(boxes, boxes.at(best), params['metric'])
        is_kept: Tensor | int = 1
        if has_class_limits:
            passes = score >= min_scores.index_select(0, best)
            is_kept = (passes & (class_slots.index_select(0, best) > 0)).long()
            class_slots = class_slots - ((labels == labels.index_select(0, best)) & passes).float()
        if decay == 'hard':
            done_mask = dropped(done_mask, iou <= thresholds)
        elif decay == 'gaussian':
            current = current * (iou * iou / -params['sigma']).exp()
        elif decay == 'linear':
            current = current * (1 - iou * (iou >= thresholds).float())
        else:  # an overlap of 0 reaches a threshold of 0, but only within the group
            unaffected = (iou < thresholds) | (boxes.group != boxes.group.index_select(0, best))
            current = current * unaffected.float()
        steps_left, slots_left = steps_left - 1, slots_left - is_kept
        proceed = (score >= min_score) & (steps_left > 0) & (slots_left > 0)
        if has_class_limits:
            keepable = dropped(done_mask, (current >= min_scores) & (class_slots > 0))
            proceed, done_mask = (
                proceed & (keepable.max() == 0),
                keepable if drops_early else done_mask,
            )
        return proceed, current, done_mask, final, steps_left, slots_left, class_slots

    zeros, is_valid = torch.zeros_like(scores), scores > -math.inf
    min_scores = for_class(np.maximum(conf_thr, min_score), labels) + zeros
    class_slots = for_class(caps if len(caps) else [math.inf], labels) + zeros
    counts = torch.tensor([method.max_num]), torch.tensor([max_per_img]), class_slots
    state = (
        torch.where(is_valid, scores, zeros),
        dropped(zeros, is_valid),
        zeros - math.inf,
        *counts,
    )
    thresholds = for_class(params['iou_threshold'], labels)
    final = repeat(step, state, (boxes, labels, thresholds, min_scores))[2]
    return dropped(final, final >= min_score)


def _by_operator(
    boxes: BoxColumns, scores: Tensor, method: Method, max_per_group: int, groups: int
) -> Tensor:
    """Plain NMS through ONNX's own operator, which is several times as fast as the loop.

    It keeps at most ``max_per_group`` boxes in each of the ``groups``.
    """
    # The operator would reorder swapped corners. Offsetting the groups would round the IoUs.
    x1, y1, x2, y2 = boxes[:4]
    corners = torch.stack((x1, y1, torch.max(x1, x2), torch.max(y1, y2)), 1)
    all_dropped = torch.full_like(scores, -math.inf)
    by_group = all_dropped.expand(groups, -1).scatter(0, boxes.group.long()[None], scores[None])
    threshold = torch.tensor(method.params['iou_threshold'][:1], dtype=torch.float32)
    limits = torch.tensor([min(max_per_group, 2**31 - 1)]), threshold, torch.tensor([-3e38])
    kept = _NonMaxSuppression.apply(corners[None], by_group[None], *limits)[:, 2]
    return all_dropped.scatter(0, kept, *take(kept, scores))


class _NonMaxSuppression(torch.autograd.Function):
    """Returns a row (image, group, box) for each kept box."""

    @staticmethod
    def forward(
        ctx: object,
        boxes: Tensor,
        by_group: Tensor,
        max_per_group: Tensor,
        iou: Tensor,
        min_score: Tensor,
    ) -> Tensor:
        """It runs once, on the tracer's example."""
        with untraced():
            groups, rows = (by_group[0] > min_score).nonzero().unbind(1)
            method = parse_nms('nms', dict(iou_threshold=float(iou)), Classes(None))
            assert method is not None
            columns = boxes[0, rows], by_group[0, groups, rows], groups
            instances = Instances(
                *(np.ascontiguousarray(column.detach().numpy()) for column in columns)
            )
            no_limits = LimitTables(**vars(Limits()))
            kept = (
                greedy_nms(instances, instances.labels, method, no_limits)[0] if len(rows) else []
            )
            result = torch.stack((0 * groups, groups, rows), 1)[kept]
        return result.clone()

    @staticmethod
    def symbolic(graph: torch.Graph, *inputs: torch.Value) -> torch.Value:
        """``graph.op`` would put the node outside the loop over the images."""
        kept = graph.insertNode(graph.create('onnx::NonMaxSuppression', inputs)).output()
        return kept.setType(inputs[2].type().with_sizes([None, 3]))
