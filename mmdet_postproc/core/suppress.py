"""The stages that compare boxes: consensus, suppression with its limits, and voting."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from ..errors import InputError, OptionError
from .candidates import Candidates, as_array
from .fuse import power_product
from .kernels import consensus, greedy, limit, matrix, vote, wbf
from .kernels.overlap import METRICS
from .options.settings import UNLIMITED, Stages, Suppression, Voting

#: The most pairs of overlapping boxes that one stage may look at: a few seconds' work.
MAX_PAIRS = 1_000_000_000


def rescored(found: Candidates, weight: float) -> np.ndarray:
    """score^(1 - weight) * support^weight."""
    require_upright(found, 'consensus')
    scores, budget = np.maximum(found.scores, 0), _budget()
    support = consensus.support(found.boxes, scores, found.labels, budget)
    _check(budget)
    return power_product(scores, support, (1 - weight, weight))


def suppress(
    found: Candidates, stages: Stages, weights: Sequence[float] | None, device: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return rows, boxes and scores of the detections within the limits, by falling score."""
    method, boxes = stages.suppression, None
    if method is None:
        rows, scores = np.arange(len(found.scores)), found.scores
    elif method.function is not None:
        groups = _groups(found, stages, method)
        rows, scores = method.function(found.boxes, found.scores, groups, device, **method.params)
        by_row = np.argsort(rows)  # so that ties break as they do for the built-in methods
        rows, scores = rows[by_row], scores[by_row]
    else:
        require_upright(found, f'nms.type={method.type!r}')
        groups = _groups(found, stages, method)
        if method.type in ('nms', 'soft_nms'):
            rows, scores = _greedy(found, groups, method, stages)
            return rows, found.boxes.take(rows, 0), scores
        if method.type == 'matrix_nms':
            rows, scores = _matrix(found, groups, method)
        else:
            rows, boxes, scores = fuse_boxes(found, groups, method, weights)
            boxes, scores = boxes.astype(np.float32), scores.astype(np.float32)
    max_num = UNLIMITED if method is None else method.max_num
    limits = stages.uncalibrated_limits
    best = limit.best_within_limits(scores, found.labels[rows], max_num, *limits)
    rows = rows[best]
    return rows, found.boxes.take(rows, 0) if boxes is None else boxes[best], scores[best]


def voted(boxes: np.ndarray, rows: np.ndarray, found: Candidates, voting: Voting) -> np.ndarray:
    require_upright(found, f'voting={voting.method!r}')
    budget, by_closeness = _budget(), voting.method == 'paa'
    boxes = vote.vote(
        boxes, rows, found.boxes, found.scores, found.labels, budget, voting.iou, by_closeness
    )
    _check(budget)
    return boxes


def fuse_boxes(
    found: Candidates, groups: np.ndarray, method: Suppression, weights: Sequence[float] | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Weighted boxes fusion, in float64 whatever the input. Returns rows, boxes and scores.

    ``weights`` has an entry for each view or model; None means that all boxes are one head's.
    """
    if found.scores.min() < 0:
        raise InputError('weighted boxes fusion weighs boxes by score: no score may be negative')
    conf_type = method.params['conf_type'] or ('max' if weights is None else 'matched_avg')
    budget = _budget()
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
    _check(budget)
    return result


def _groups(found: Candidates, stages: Stages, method: Suppression) -> np.ndarray:
    if method.class_agnostic:
        return np.zeros_like(found.labels)
    return found.labels if stages.class_groups is None else stages.class_groups[found.labels]


def _greedy(
    found: Candidates, groups: np.ndarray, method: Suppression, stages: Stages
) -> tuple[np.ndarray, np.ndarray]:
    params, budget = method.params, _budget()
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
        *stages.uncalibrated_limits,
    )
    _check(budget)
    return result


def _matrix(
    found: Candidates, groups: np.ndarray, method: Suppression
) -> tuple[np.ndarray, np.ndarray]:
    params, budget = method.params, _budget()
    gaussian = params['kernel'] == 'gaussian'
    scores = matrix.matrix_scores(
        found.boxes, found.scores, groups, budget, gaussian, params['sigma']
    )
    _check(budget)
    rows = np.flatnonzero(scores >= np.float32(params['min_score']))
    return rows, scores[rows]


def require_upright(found: Candidates, option: str) -> None:
    if found.boxes.shape[1] != 4:
        raise OptionError(
            f'{option} needs upright boxes of 4 numbers, and these have {found.boxes.shape[1]}. '
            "They take only mmcv's nms types, such as 'nms_rotated', or a registered one"
        )


def _budget() -> np.ndarray:
    return np.array([MAX_PAIRS], np.int64)


def _check(budget: np.ndarray) -> None:
    if budget[0] < 0:
        raise InputError(
            f'more than {MAX_PAIRS:,} pairs of overlapping boxes are past the limit: '
            'pass fewer boxes, with a higher score_thr or a lower nms_pre'
        )
