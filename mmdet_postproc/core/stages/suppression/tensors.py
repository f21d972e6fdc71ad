"""Suppression on tensors. The last candidate is a padding row, with no area and no score."""

from __future__ import annotations

import math
from typing import Any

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
    found: Instances, method: Method, class_groups: np.ndarray | None, context: TensorContext
) -> Tensor:
    """(n,) each candidate's score after suppression, or minus infinity if it is removed.

    One that the limits will cut may be removed already.
    """
    boxes, scores, labels, limits = found.boxes, found.scores, found.labels, context.limits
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
    own = BoxColumns.of(boxes, groups, params['offset'])
    is_plain = method.type == 'nms' and params['metric'] == 'iou'
    if is_plain and len(set(params['iou_threshold'])) == 1 and is_onnx():
        most = method.max_num
        if not (_has_class_limits(limits) and mixes_classes):
            most = min(most, limits.max_per_img)
        return _by_operator(own, scores, method, most, classes)
    return _greedy(own, scores, labels, method, limits, mixes_classes)


def _matrix(boxes: BoxColumns, scores: Tensor, kernel: str, sigma: float) -> Tensor:
    def with_better(ious: Tensor, values: Tensor, rows: Tensor, others: Tensor) -> Tensor:
        return ious * (values[:, 0] < rows[:, None].float()).float()

    def covering(*pairs: Tensor) -> Tensor:
        return with_better(*pairs).max(1, keepdim=True)[0]

    def harm(ious: Tensor, values: Tensor, *rows: Tensor) -> Tensor:
        ious, covered = with_better(ious, values, *rows), values[:, 1]
        if kernel == 'gaussian':
            return (ious * ious - covered * covered).max(1, keepdim=True)[0].expand(-1, 2)
        ratios = torch.where(covered < 1, (1 - ious) / (1 - covered), torch.tensor(1.0))
        return ratios.min(1, keepdim=True)[0].expand(-1, 2)

    order = best_rows(scores)
    boxes, ranks = boxes.at(order), torch.arange(count(order))[:, None].float()
    covered = over_neighbours(covering, boxes, boxes, ranks)
    worst = over_neighbours(harm, boxes, boxes, torch.cat((ranks, covered), 1))[:, 0]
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
    """Take the best box, lower those that it overlaps, and repeat until no more can be kept."""
    params, (conf_thr, caps, max_per_img) = method.params, limits
    decay, is_filtered = params.get('method', 'hard'), _has_class_limits(limits)
    floor = max(params.get('min_score', np.finfo(np.float32).min), float(conf_thr.min()))
    # A box that cannot leave still counts for `max_num`, and lowers the other classes of its group.
    skips_hopeless = method.max_num == UNLIMITED and not mixes_classes

    def step(given: Any, current: Tensor, out: Tensor, final: Tensor, *counts: Tensor) -> tuple:
        """``out`` is minus infinity for the boxes that are done with, and else 0."""
        (boxes, labels, thresholds, least), (turns, left, room) = given, counts
        score, best = (current + out).max(0, keepdim=True)
        # When none is left, `best` is a box that has had its turn.
        final = final.scatter(0, best, torch.max(score, final.index_select(0, best)))
        out = out.scatter(0, best, torch.tensor([-math.inf]))
        amount = overlap(boxes, boxes.at(best), params['metric'])
        leaves: Any = 1
        if is_filtered:
            passes = score >= least.index_select(0, best)
            leaves = (passes & (room.index_select(0, best) > 0)).long()
            room = room - ((labels == labels.index_select(0, best)) & passes).float()
        if decay == 'hard':
            out = dropped(out, amount <= thresholds)
        elif decay == 'gaussian':
            current = current * (amount * amount / -params['sigma']).exp()
        elif decay == 'linear':
            current = current * (1 - amount * (amount >= thresholds).float())
        else:  # an overlap of 0 reaches a threshold of 0, but only within the group
            spared = (amount < thresholds) | (boxes.group != boxes.group.index_select(0, best))
            current = current * spared.float()
        turns, left = turns - 1, left - leaves
        again = (score >= floor) & (turns > 0) & (left > 0)
        if is_filtered:
            hopeful = dropped(out, (current >= least) & (room > 0))
            again, out = again & (hopeful.max() == 0), hopeful if skips_hopeless else out
        return again, current, out, final, turns, left, room

    zeros, is_in = torch.zeros_like(scores), scores > -math.inf
    least = for_class(np.maximum(conf_thr, floor), labels) + zeros
    room = for_class(caps if len(caps) else [math.inf], labels) + zeros
    counts = torch.tensor([method.max_num]), torch.tensor([max_per_img]), room
    state = torch.where(is_in, scores, zeros), dropped(zeros, is_in), zeros - math.inf, *counts
    thresholds = for_class(params['iou_threshold'], labels)
    final = repeat(step, state, (boxes, labels, thresholds, least))[2]
    return dropped(final, final >= floor)


def _by_operator(
    boxes: BoxColumns, scores: Tensor, method: Method, most: int, groups: int
) -> Tensor:
    """Plain NMS through ONNX's own operator, which is several times as fast as the loop.

    It keeps at most ``most`` boxes in each of the ``groups``.
    """
    # The operator would turn an inside-out box round. Shifting the groups apart would round IoUs.
    x1, y1, x2, y2 = boxes[:4]
    corners = torch.stack((x1, y1, torch.max(x1, x2), torch.max(y1, y2)), 1)
    nothing = torch.full_like(scores, -math.inf)
    by_group = nothing.expand(groups, -1).scatter(0, boxes.group.long()[None], scores[None])
    threshold = torch.tensor(method.params['iou_threshold'][:1], dtype=torch.float32)
    limits = torch.tensor([min(most, 2**31 - 1)]), threshold, torch.tensor([-3e38])
    kept = _NonMaxSuppression.apply(corners[None], by_group[None], *limits)[:, 2]
    return nothing.scatter(0, kept, *take(kept, scores))


class _NonMaxSuppression(torch.autograd.Function):
    """Gives a row (image, group, box) for each box that stays."""

    @staticmethod
    def forward(ctx: Any, boxes: Tensor, by_group: Tensor, most: Any, iou: Any, floor: Any) -> Any:
        """It runs once, on the tracer's example."""
        with untraced():
            groups, rows = (by_group[0] > floor).nonzero().unbind(1)
            method = parse_nms('nms', dict(iou_threshold=float(iou)), Classes(None))
            assert method is not None
            columns = boxes[0, rows], by_group[0, groups, rows], groups
            found = Instances(*(np.ascontiguousarray(own.detach().numpy()) for own in columns))
            no_limits = LimitTables(**vars(Limits()))
            kept = greedy_nms(found, found.labels, method, no_limits)[0] if len(rows) else []
            result = torch.stack((0 * groups, groups, rows), 1)[kept]
        return result.clone()

    @staticmethod
    def symbolic(graph: Any, *inputs: Any) -> Any:
        """``graph.op`` would put the node outside the loop over the images."""
        kept = graph.insertNode(graph.create('onnx::NonMaxSuppression', inputs)).output()
        return kept.setType(inputs[2].type().with_sizes([None, 3]))
