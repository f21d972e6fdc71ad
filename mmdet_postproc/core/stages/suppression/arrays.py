"""Suppression on NumPy arrays, through the compiled kernels."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from ....errors import InputError
from ...instances import Instances, as_array
from ...kernels import greedy, matrix, wbf
from ...kernels.overlap import METRICS
from ..base import Context, LimitTables, check_pair_budget, pair_budget, require_axis_aligned
from ..limits import within_limits
from .config import Method


def suppress(
    instances: Instances, groups: np.ndarray, method: Method, context: Context
) -> Instances:
    """The detections within the limits, by descending score.

    Args:
        instances: The candidates, with their fused scores.
        groups: (n,) int64. Only boxes of one group suppress each other.
        method: The parsed ``nms`` dict.
        context: Gives the limits, the weights of several models, and the device for mmcv.
    """
    if method.function is not None:
        arguments = instances.boxes, instances.scores, groups, context.device
        rows, scores = method.function(*arguments, **method.params)
        by_row = np.argsort(rows)  # so that ties break as they do for the built-in methods
        kept = instances.take(rows[by_row], scores=scores[by_row])
        return within_limits(kept, context.limits, method.max_num)
    require_axis_aligned(instances, f'nms.type={method.type!r}')
    if method.type == 'matrix_nms':
        return within_limits(_matrix_nms(instances, groups, method), context.limits, method.max_num)
    if method.type == 'wbf':
        rows, boxes, scores = fuse_boxes(instances, groups, method, context.weights)
        kept = instances.take(
            rows, boxes=boxes.astype(np.float32), scores=scores.astype(np.float32)
        )
        return within_limits(kept, context.limits, method.max_num)
    rows, scores = greedy_nms(instances, groups, method, context.limits)
    return instances.take(rows, scores=scores)


def fuse_boxes(
    instances: Instances, groups: np.ndarray, method: Method, weights: Sequence[float] | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Weighted boxes fusion, in float64 whatever the input. Returns rows, boxes and scores.

    ``weights`` has an entry for each view or model; None means that all boxes are one head's.
    """
    if instances.scores.min() < 0:
        raise InputError('weighted boxes fusion weighs boxes by score: no score may be negative')
    conf_type = method.params['conf_type'] or ('max' if weights is None else 'matched_avg')
    budget = pair_budget()
    result = wbf.fuse_boxes(
        as_array(instances.boxes, np.float64),
        as_array(instances.scores, np.float64),
        instances.labels,
        groups,
        budget,
        method.params['iou_threshold'],
        np.zeros_like(instances.labels) if instances.sources is None else instances.sources,
        as_array([1] if weights is None else weights, np.float64),
        wbf.CONF_TYPES[conf_type],
        method.params['allows_overflow'],
    )
    check_pair_budget(budget)
    return result


def greedy_nms(
    instances: Instances, groups: np.ndarray, method: Method, limits: LimitTables
) -> tuple[np.ndarray, np.ndarray]:
    """NMS or Soft-NMS, which stops at the limits. Returns the kept rows and their scores."""
    params, budget = method.params, pair_budget()
    if method.type == 'soft_nms':
        decay, sigma, min_score = (
            greedy.DECAYS[params['method']],
            params['sigma'],
            params['min_score'],
        )
    else:
        decay, sigma, min_score = greedy.HARD, 1.0, -np.inf
        if params['score_threshold'] > 0:  # mmcv keeps only the scores above it
            min_score = float(np.nextafter(np.float32(params['score_threshold']), np.float32(2)))
    result = greedy.greedy_nms(
        instances.boxes,
        instances.scores,
        instances.labels,
        groups,
        budget,
        params['iou_threshold'].astype(np.float32),
        METRICS[params['metric']],
        float(params['offset']),
        decay,
        sigma,
        min_score,
        method.max_num,
        *limits,
    )
    check_pair_budget(budget)
    return result


def _matrix_nms(instances: Instances, groups: np.ndarray, method: Method) -> Instances:
    params, budget = method.params, pair_budget()
    gaussian = params['kernel'] == 'gaussian'
    scores = matrix.matrix_scores(
        instances.boxes, instances.scores, groups, budget, gaussian, params['sigma']
    )
    check_pair_budget(budget)
    return instances.replace(scores=scores)[
        np.flatnonzero(scores >= np.float32(params['min_score']))
    ]
