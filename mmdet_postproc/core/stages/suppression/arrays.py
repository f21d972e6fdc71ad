"""Suppression on NumPy arrays, through the compiled kernels."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from ....errors import InputError
from ...instances import Instances, as_array
from ...kernels import greedy, matrix, wbf
from ...kernels.overlap import METRICS
from ..base import Context, LimitTables, check_pair_budget, pair_budget, require_upright
from ..limits import within_limits
from .config import Method


def suppress(found: Instances, groups: np.ndarray, method: Method, context: Context) -> Instances:
    """The detections within the limits, by falling score.

    Args:
        found: The candidates, with their fused scores.
        groups: (n,) int64. Only boxes of one group suppress each other.
        method: How they do.
        context: Gives the limits, the weights of several models, and the device for mmcv.
    """
    if method.function is not None:
        arguments = found.boxes, found.scores, groups, context.device
        rows, scores = method.function(*arguments, **method.params)
        by_row = np.argsort(rows)  # so that ties break as they do for the built-in methods
        kept = found[rows[by_row]].replace(scores=scores[by_row])
        return within_limits(kept, context.limits, method.max_num)
    require_upright(found, f'nms.type={method.type!r}')
    if method.type == 'matrix_nms':
        return within_limits(_matrix_nms(found, groups, method), context.limits, method.max_num)
    if method.type == 'wbf':
        rows, boxes, scores = fuse_boxes(found, groups, method, context.weights)
        kept = found[rows].replace(boxes=boxes.astype(np.float32), scores=scores.astype(np.float32))
        return within_limits(kept, context.limits, method.max_num)
    rows, scores = greedy_nms(found, groups, method, context.limits)
    return found[rows].replace(scores=scores)


def fuse_boxes(
    found: Instances, groups: np.ndarray, method: Method, weights: Sequence[float] | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Weighted boxes fusion, in float64 whatever the input. Returns rows, boxes and scores.

    ``weights`` has an entry for each view or model; None means that all boxes are one head's.
    """
    if found.scores.min() < 0:
        raise InputError('weighted boxes fusion weighs boxes by score: no score may be negative')
    conf_type = method.params['conf_type'] or ('max' if weights is None else 'matched_avg')
    budget = pair_budget()
    result = wbf.fuse_boxes(
        as_array(found.boxes, np.float64),
        as_array(found.scores, np.float64),
        found.labels,
        groups,
        budget,
        method.params['iou_threshold'],
        np.zeros_like(found.labels) if found.sources is None else found.sources,
        as_array([1] if weights is None else weights, np.float64),
        wbf.CONF_TYPES[conf_type],
        method.params['allows_overflow'],
    )
    check_pair_budget(budget)
    return result


def greedy_nms(
    found: Instances, groups: np.ndarray, method: Method, limits: LimitTables
) -> tuple[np.ndarray, np.ndarray]:
    """NMS or Soft-NMS, which stops at the limits. Returns the kept rows and their scores."""
    params, budget = method.params, pair_budget()
    if method.type == 'soft_nms':
        decay, sigma, floor = greedy.DECAYS[params['method']], params['sigma'], params['min_score']
    else:
        decay, sigma, floor = greedy.HARD, 1.0, -np.inf
        if params['score_threshold'] > 0:  # mmcv keeps only the scores above it
            floor = float(np.nextafter(np.float32(params['score_threshold']), np.float32(2)))
    result = greedy.greedy_nms(
        found.boxes,
        found.scores,
        found.labels,
        groups,
        budget,
        params['iou_threshold'].astype(np.float32),
        METRICS[params['metric']],
        float(params['offset']),
        decay,
        sigma,
        floor,
        method.max_num,
        *limits,
    )
    check_pair_budget(budget)
    return result


def _matrix_nms(found: Instances, groups: np.ndarray, method: Method) -> Instances:
    params, budget = method.params, pair_budget()
    gaussian = params['kernel'] == 'gaussian'
    scores = matrix.matrix_scores(
        found.boxes, found.scores, groups, budget, gaussian, params['sigma']
    )
    check_pair_budget(budget)
    return found.replace(scores=scores)[np.flatnonzero(scores >= np.float32(params['min_score']))]
