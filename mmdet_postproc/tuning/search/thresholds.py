"""The search for F1, LRP and recall at a precision: a grid, and then exact thresholds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...core.options import values
from ...core.options.settings import UNLIMITED
from ..plan import REFINEMENTS, Plan
from ..score.kernels import FP, OBJECTS, TP
from ..score.objectives import ByCounts, f1, precision, recall
from ..score.trials import Setting, Trials, changed
from .cuts import Cuts
from .folds import Folds
from .result import Axis, Cell, Grid


def search_thresholds(
    trials: Trials, objective: ByCounts, plan: Plan, folds: Folds
) -> tuple[Grid, dict[str, list[Setting]]]:
    """The grid, and for each step the setting of each fit."""
    grid, best = search_grid(trials, objective, plan, folds)
    names = REFINEMENTS[: REFINEMENTS.index(plan.refine) + 1]
    fits = [[grid.cells[index].test_cfg] for index in best]
    for iou in sorted({grid.cells[index].fields['nms_iou'] for index in best if len(names) > 1}):
        base = changed(trials.start, nms_at(trials, iou), conf_thr=None)
        outcome = trials.outcome(base)
        ranked = outcome.take(np.lexsort((-outcome.scores, outcome.labels)))
        for fit, index, weights in zip(fits, best, folds.training):
            cell = grid.cells[index].fields
            if cell['nms_iou'] == iou:
                cuts = Cuts(trials, objective, ranked, weights)
                refined = _refined(trials, base, cuts, cell['conf_thr'], plan.min_objects)
                fit.extend(setting for _, setting in zip(names[1:], refined))
    return grid, dict(zip(names, map(list, zip(*fits))))


def search_grid(
    trials: Trials, objective: ByCounts, plan: Plan, folds: Folds
) -> tuple[Grid, list[int]]:
    """Every cell, and the index of each fit's best. The pipeline runs once for each NMS IoU."""
    cells, merits = [], []
    for iou in plan.nms_iou:
        base = changed(trials.start, nms_at(trials, iou), conf_thr=plan.conf_thr[0])
        outcome = trials.outcome(base)
        by_fit = [trials.counts_from(plan.conf_thr, outcome, seen) for seen in folds.training]
        merits.append([objective.merit(counts) for counts in by_fit])
        for conf_thr, counts, merit in zip(plan.conf_thr, by_fit[-1], merits[-1][-1]):
            cells.append(
                Cell(
                    changed(base, conf_thr=conf_thr),
                    float(objective.shown(merit)),
                    objective.shown(objective.of_class(counts)),
                    dict(conf_thr=conf_thr, nms_iou=iou, **pooled(counts)),
                )
            )

    # Of equal cells the most central wins, so that a plateau is not taken for an edge.
    axes = plan.nms_iou, plan.conf_thr
    off_centre = np.add.outer(*(abs(np.arange(len(a)) - (len(a) - 1) / 2) for a in axes)).ravel()
    best = [int(np.lexsort((off_centre, -fit.ravel()))[0]) for fit in np.swapaxes(merits, 0, 1)]
    chosen = cells[best[-1]].fields
    edges = [
        f'{name}={chosen[name]:g}'
        for name, axis in (('conf_thr', plan.conf_thr), ('nms_iou', plan.nms_iou))
        if len(axis) > 1 and chosen[name] in (axis[0], axis[-1])
    ]
    rows, columns = ([f'{value:g}' for value in axis] for axis in axes)
    return Grid(Axis('NMS IoU', rows), Axis('conf_thr', columns), cells, best[-1], edges), best


def pooled(counts: np.ndarray) -> dict[str, Any]:
    """The figures of all classes together, from (classes, 4) counts."""
    total = counts.sum(0)
    return dict(
        tp=int(total[TP]),
        fp=int(total[FP]),
        fn=int(total[OBJECTS] - total[TP]),
        precision=float(precision(total)),
        recall=float(recall(total)),
        pooled_f1=float(f1(total)),
    )


def keeps_method(trials: Trials) -> bool:
    """Whether the starting config's suppression has an IoU threshold for the grid to vary."""
    method = trials.options.stages.suppression
    if method is None or 'iou_threshold' not in method.params:
        return False
    return not (method.type == 'soft_nms' and method.params['method'] == 'gaussian')


def nms_at(trials: Trials, iou: float) -> dict[str, Any]:
    if not keeps_method(trials):
        return other_method(trials, type='nms', iou_threshold=iou)
    own = values.section('nms', trials.start['nms'])
    own.pop('iou_thr', None)
    return {**own, 'iou_threshold': iou}


def other_method(trials: Trials, **nms: Any) -> dict[str, Any]:
    """An ``nms`` with those of the starting config's keys that every method shares."""
    own = values.section('nms', trials.start.get('nms'))
    return {**nms, **{key: own[key] for key in ('class_agnostic', 'max_num') if key in own}}


def _refined(
    trials: Trials, base: Setting, cuts: Cuts, conf_thr: float, min_objects: int
) -> Iterator[Setting]:
    """The setting after each step that follows the grid."""
    single = cuts.single(conf_thr)
    yield changed(base, conf_thr=single)

    free = cuts.objects >= min_objects
    thresholds = cuts.thresholds([single] * trials.classes, [UNLIMITED] * trials.classes, free)
    setting = changed(base, conf_thr=_shortest(thresholds))
    yield setting

    caps = cuts.caps(thresholds, free)
    if min(caps) < UNLIMITED:
        thresholds = cuts.thresholds(thresholds, caps, free)
        own = trials.options.stages.limits.max_per_class
        caps = np.minimum(caps, own).tolist() if len(own) else caps
        limits = [-1 if cap == UNLIMITED else cap for cap in caps]
        setting = changed(base, conf_thr=_shortest(thresholds), max_per_class=_shortest(limits))
    yield setting


def _shortest(per_class: Sequence[Any]) -> Any:
    return per_class[0] if len(set(per_class)) == 1 else list(per_class)
