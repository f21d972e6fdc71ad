"""The search for mAP: the suppression method, consensus, fusion exponents and voting.

A grid of methods by consensus comes first. From its best cell the search climbs: it takes the best
value of one parameter after another, until none gains.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from ..plan import Plan
from ..score.objectives import Objective
from ..score.trials import Outcome, Setting, Trials, changed, selects_by_fusion
from .calibrate import calibrates, usual_f1
from .folds import Fits, Folds
from .grid import other_method
from .result import Axis, Cell, Grid
from .simplify import LOWEST_MIN_SCORE, without_defaults

_CONSENSUS = (0.0, 0.25, 0.5, 0.75, 1.0)
# The grid uses the first share, scale and voting, which did well on validation splits. Which method
# is best depends on the voting, so a grid without any would start the climb on the wrong hill.
#: b / (a + b) of cls^a * factor^b.
_FACTOR_SHARES = (0.4, 0.0, 0.2, 0.3, 0.5, 0.6, 0.7, 0.85, 1.0)
#: a + b, as a multiple of the usual. It changes no ranking, but how much a decay or a vote weighs.
_SCALES = (1.0, 0.5, 1.5, 2.0)
_VOTING = (('paa', 0.01), ('none', None), *(('score', iou) for iou in (0.6, 0.7, 0.8, 0.9)))
_SIGMAS = (0.1, 0.2, 0.3, 0.5, 0.8)
_MATRIX_SIGMAS = (2.0, 4.0, 8.0)
#: Consensus can sink a class of small objects below the others, where no calibration lifts it. So
#: a setting pays this much mAP for each point by which its F1 at 0.3 is below the start's.
_PRICE_OF_F1 = 1.0
_MOST_THREADS = 4  # the work between kernels takes the GIL
#: Settings that are scored at once hold their detections: together, about this many.
_DETECTIONS_AT_ONCE = 10_000_000
#: So few parameters are chosen well on a part of a large split that has this much of both.
_ENOUGH_IMAGES, _ENOUGH_OBJECTS = 1500, 10_000
#: About how many settings the climbs try beside the grid's.
_USUAL_CLIMB = 150


class _Point(NamedTuple):
    """An index into each parameter's values, in the order in which a climb tries them."""

    share: int = 0
    voting: int = 0
    scale: int = 0
    consensus: int = 0
    method: int = 0


def _batches(points: Sequence[_Point], size: int) -> Iterator[list[_Point]]:
    """Up to ``size`` points at a time that score the candidates in the same way."""
    alike: dict[_Point, list[_Point]] = {}
    for point in points:
        alike.setdefault(point._replace(method=0, voting=0), []).append(point)
    for group in alike.values():
        yield from (group[start : start + size] for start in range(0, len(group), size))


class _Method(NamedTuple):
    family: str
    key: str
    tried: Sequence[float]
    value: float
    others: dict[str, Any]

    def __str__(self) -> str:
        if not self.others:
            return self.family
        return f'{self.family} {"sigma" if self.key == "sigma" else "IoU"} {self.value:g}'


def _methods(trials: Trials, plan: Plan) -> list[_Method]:
    soft, ious = dict(type='soft_nms', min_score=LOWEST_MIN_SCORE), plan.nms_iou
    families = (
        ('NMS', 'iou_threshold', ious, dict(type='nms')),
        ('linear Soft-NMS', 'iou_threshold', ious, dict(soft, method='linear')),
        ('Gaussian Soft-NMS', 'sigma', _SIGMAS, dict(soft, method='gaussian')),
        ('Matrix NMS', 'sigma', _MATRIX_SIGMAS, dict(soft, type='matrix_nms')),
        ('WBF', 'iou_threshold', ious, dict(type='wbf')),
    )
    methods = [
        _Method(family, key, tried, value, others)
        for family, key, tried, others in families
        for value in tried
        if family != 'WBF' or (trials.may_move_boxes and not plan.exportable)
    ]
    may_go_without = trials.options.stages.suppression is None
    return [_Method('none', '', (), 0, {})] * may_go_without + methods


def _consensus(trials: Trials) -> Sequence[float]:
    """A results file has lost the neighbours that consensus, voting and WBF would have in a head.
    What they did to the file would say nothing about what they do when pasted into a config."""
    return _CONSENSUS[:1] if trials.finished or trials.is_rescored else _CONSENSUS


def expected_settings(trials: Trials, plan: Plan) -> int:
    grid = len(_methods(trials, plan)) * len(_consensus(trials))
    return grid + _USUAL_CLIMB * (len(_consensus(trials)) > 1)


class _Space:
    """The settings, each scored at most once, for all fits at a time."""

    def __init__(self, trials: Trials, objective: Objective, plan: Plan, folds: Folds) -> None:
        self._trials, self._objective, self._folds = trials, objective, folds
        # A head with prediction code of its own and no factor may have multiplied one in already.
        may_fuse = trials.traits.shares_cfg and not trials.traits.has_factor
        is_fixed = trials.finished or trials.is_rescored
        self._free = not (is_fixed or may_fuse or selects_by_fusion(trials.options))
        self.methods = _methods(trials, plan)
        self._voting = _VOTING if trials.may_move_boxes else ((None, None),)
        self._shares = _FACTOR_SHARES if self._free and trials.traits.has_factor else (0.0,)
        scales = _SCALES if self._free else _SCALES[:1]
        axes = self._shares, self._voting, scales, _consensus(trials), self.methods
        self._sizes = _Point(*map(len, axes))
        self._usual_f1 = []
        if calibrates(trials, plan):
            start = trials.outcome(changed(trials.start, conf_thr=None)).judged()
            self._usual_f1 = [usual_f1(trials, start, seen, False) for seen in folds.training]
        #: For each fit, a merit that it has reached. Below that, the exact one does not matter.
        self._reached = [-np.inf] * len(folds.training)
        self.cells: dict[_Point, Cell] = {}
        self._merits: dict[_Point, list[float]] = {}

    def best(self, points: Sequence[_Point], fit: int) -> _Point:
        """The first wins a tie."""
        new = [point for point in dict.fromkeys(points) if point not in self.cells]
        trials, limits = self._trials, self._trials.options.stages.limits
        detections = trials.images * min(limits.max_per_img, trials.mean_candidates)
        at_once = max(int(_DETECTIONS_AT_ONCE / max(detections, 1)), 1)
        threads = min(os.cpu_count() or 1, _MOST_THREADS, at_once)
        batches = _batches(new, min(at_once // threads, -(-len(new) // threads)))
        with ThreadPoolExecutor(threads) as pool:
            scored = dict(itertools.chain.from_iterable(pool.map(self._score, batches)))
        for point in new:
            self.cells[point], self._merits[point] = scored[point]
        best = max(points, key=lambda point: self._merits[point][fit])
        self._reached[fit] = self._merits[best][fit]
        return best

    def climb(self, point: _Point, fit: int) -> _Point:
        before = None
        while point != before:
            before = point
            for axis, size in self._sizes._asdict().items():
                line = [point._replace(**{axis: index}) for index in range(size)]
                point = self.best([point, *line], fit)
        return point

    def _setting(self, point: _Point) -> Setting:
        trials, method = self._trials, self.methods[point.method]
        voting, iou = self._voting[point.voting]
        nms = {**method.others, method.key: method.value}
        setting = changed(
            trials.base,
            other_method(trials, **nms) if method.others else None,
            calibration=None,
            consensus=_CONSENSUS[point.consensus] or None,
            voting=voting,
            voting_iou=iou,
        )
        if not self._free:
            return setting
        total = _SCALES[point.scale] * (2 if trials.traits.has_factor else 1)
        b = total * self._shares[point.share]
        return changed(setting, fusion='power', exponents=(round(total - b, 6), round(b, 6)))

    def _score(self, batch: Sequence[_Point]) -> list[tuple[_Point, tuple[Cell, list[float]]]]:
        settings = list(map(self._setting, batch))
        outcomes = self._trials.outcomes(settings, coco=True)
        return list(zip(batch, map(self._cell, batch, settings, outcomes)))

    def _cell(self, point: _Point, setting: Setting, outcome: Outcome) -> tuple[Cell, list[float]]:
        """The cell on all images, and its merit for each fit."""
        score = self._objective.scorer(self._trials, outcome)
        by_fit = [score(seen) for seen in self._folds.training]
        merits, judged = [merit for merit, _ in by_fit], outcome.judged()
        for fit, (wanted, seen) in enumerate(zip(self._usual_f1, self._folds.training)):
            if merits[fit] >= self._reached[fit]:
                lost = wanted - usual_f1(self._trials, judged, seen, calibrate=True)
                merits[fit] -= _PRICE_OF_F1 * max(lost, 0)
        a, b = self._trials.stages(setting).fusion.exponents or (None, None)
        voting, iou = self._voting[point.voting]
        fields = dict(
            method=str(self.methods[point.method]),
            cls_exponent=a,
            factor_exponent=b,
            voting=voting,
            voting_iou=iou,
            consensus=_CONSENSUS[point.consensus],
        )
        return Cell(setting, merits[-1], *by_fit[-1], fields), merits


def search_methods(
    trials: Trials, objective: Objective, plan: Plan, folds: Folds
) -> tuple[Grid, dict[str, Fits]]:
    """The grid, and for each step the setting of each fit."""
    share = max(_ENOUGH_IMAGES / trials.images, _ENOUGH_OBJECTS / len(trials.object_labels))
    if share < 1:
        trials, folds = folds.part(share)
    space = _Space(trials, objective, plan, folds)
    rows = Axis('method', list(map(str, space.methods)))
    title = 'consensus' + ', with PAA voting' * trials.may_move_boxes
    columns = Axis(title, [f'{weight:g}' for weight in _CONSENSUS])
    has_one_column = len(_consensus(trials)) == 1
    if has_one_column:
        columns = Axis('', [objective.title])
    points = [
        _Point(method=row, consensus=column)
        for row, column in np.ndindex(len(rows.labels), len(columns.labels))
    ]

    fits = range(len(folds.training))
    on_grid = [space.best(points, fit) for fit in fits]
    climbed = [space.climb(on_grid[fit], fit) for fit in fits[:-1]]
    # The fit on all images holds none out, so it may also use what the others have tried.
    climbed.append(space.climb(space.best(list(space.cells), fits[-1]), fits[-1]))

    # Consensus has no edge: its values span its whole range.
    method = space.methods[on_grid[-1].method]
    on_edge = len(method.tried) > 1 and method.value in (method.tried[0], method.tried[-1])
    cells, edges = list(space.cells.values()), [str(method)] if on_edge else []
    grid = Grid(rows, columns, cells, points.index(on_grid[-1]), edges, trials.images)
    steps = {'grid': on_grid} if has_one_column else {'grid': on_grid, 'refined': climbed}
    return grid, {
        name: [without_defaults(trials, space.cells[point].test_cfg) for point in best]
        for name, best in steps.items()
    }
