"""The grid search over ``conf_thr`` and NMS IoU: the first step of a threshold search."""

from __future__ import annotations

import numpy as np

from ...core.config import values
from ..plan import Plan
from ..score.objectives import ByCounts, pooled
from ..score.trials import Setting, Trials, changed
from .folds import Folds
from .result import Axis, Cell, SearchGrid

_MAX_COLUMNS = 19
_ROUND_STEPS = [digit * 10.0**power for power in range(-6, -1) for digit in (1, 2, 2.5, 3, 4, 5)]
#: The default grid ends at the threshold that caps recall at this value.
_MIN_RECALL = 0.02


def search_grid(
    trials: Trials, objective: ByCounts, plan: Plan, folds: Folds
) -> tuple[SearchGrid, list[Setting]]:
    """Score every cell, and return the grid and each fit's best setting.

    The pipeline runs once for each NMS IoU.
    """
    thresholds = plan.conf_thr or _covering_thresholds(trials)
    nms_is_optional = trials.options.stages.suppression is None
    ious: list[float | None] = list(plan.nms_ious)
    if nms_is_optional:
        ious.append(None)
    cells, merits, reported = [], [], objective.reported
    for iou in ious:
        base = changed(trials.base, _nms_at(trials, iou), conf_thr=thresholds[0])
        outcome = trials.outcome(base)
        by_fit = [trials.counts_from(thresholds, outcome, weights) for weights in folds.training]
        merits.append([objective.merit(counts) for counts in by_fit])
        for conf_thr, counts, merit in zip(thresholds, by_fit[-1], merits[-1][-1]):
            cells.append(
                Cell(
                    changed(base, conf_thr=conf_thr),
                    float(merit),
                    float(reported.to_score(reported.merit(counts))),
                    reported.to_score(reported.of_class(counts)),
                    dict(conf_thr=conf_thr, nms_iou=iou, **pooled(counts)),
                )
            )

    # Ties go to the most central cell, so that a plateau is not reported as an edge. If the
    # starting config has no suppression, they go to the cell that suppresses least.
    sizes = len(ious), len(thresholds)
    row_costs, column_costs = (abs(np.arange(size) - (size - 1) / 2) for size in sizes)
    if nms_is_optional:
        row_costs = -np.arange(len(ious)) * len(thresholds)
    costs = np.add.outer(row_costs, column_costs).ravel()
    best = [int(np.lexsort((costs, -fit.ravel()))[0]) for fit in np.swapaxes(merits, 0, 1)]
    chosen = cells[best[-1]].fields
    edges = [
        f'{name}={chosen[name]:g}'
        for name, axis in (('conf_thr', thresholds), ('nms_iou', ious))
        if len(axis) > 1 and chosen[name] is not None and chosen[name] in (axis[0], axis[-1])
    ]
    rows = Axis('NMS IoU', ['none' if iou is None else f'{iou:g}' for iou in ious])
    columns = Axis('conf_thr', [f'{value:g}' for value in thresholds])
    grid = SearchGrid(rows, columns, cells, best[-1], edges, trials.images)
    return grid, [cells[index].test_cfg for index in best]


def _covering_thresholds(trials: Trials) -> tuple[float, ...]:
    """Round steps from near 0 up to the detector's high scores, whatever their scale."""
    scores = np.sort(trials.outcome(trials.base).scores)[::-1]
    high = scores[: int(_MIN_RECALL * len(trials.object_labels)) + 1].min(initial=1)
    step = next((s for s in _ROUND_STEPS if s * _MAX_COLUMNS >= high), _ROUND_STEPS[-1])
    count = int(np.clip(np.ceil(high / step), 1, _MAX_COLUMNS))
    return tuple(round(step * index, 9) for index in range(1, count + 1))


def keeps_method(trials: Trials) -> bool:
    """Whether the starting config's suppression has an IoU threshold for the grid to vary."""
    method = trials.options.stages.method
    if method is None or 'iou_threshold' not in method.params:
        return False
    return not (method.type == 'soft_nms' and method.params['method'] == 'gaussian')


def _nms_at(trials: Trials, iou: float | None) -> dict[str, object] | None:
    if iou is None:
        return None
    if not keeps_method(trials):
        return other_method(trials, type='nms', iou_threshold=iou)
    start_nms = values.section('nms', trials.start['nms'])
    start_nms.pop('iou_thr', None)
    return {**start_nms, 'iou_threshold': iou}


def other_method(trials: Trials, **nms: object) -> dict[str, object]:
    """An ``nms`` config that keeps the starting config's method-independent keys."""
    start_nms = values.section('nms', trials.start.get('nms'))
    return {
        **nms,
        **{key: start_nms[key] for key in ('class_agnostic', 'max_num') if key in start_nms},
    }
