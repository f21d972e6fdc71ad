"""The search for mAP: fusion exponents, the suppression method, and voting.

A grid of methods by exponents comes first. From its best cell the search climbs: it takes the best
change of the voting, of the exponents' sum, or to a neighbouring cell, until none gains.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Tuple

import numpy as np

from .folds import Folds
from .objectives import Objective
from .plan import Plan
from .result import Axis, Cell, Grid
from .thresholds import other_method
from .trials import Setting, Trials, changed, selects_by_fusion

#: b / (a + b) of cls^a * factor^b.
_FACTOR_SHARES = (0.0, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7)
#: a + b, as a multiple of the usual. It changes no ranking, but how much a decay or a vote weighs.
_SCALES = (1.0, 0.5, 1.5, 2.0)
_SIGMAS = (0.1, 0.2, 0.3, 0.5, 0.8)
_MATRIX_SIGMAS = (2.0, 4.0, 8.0)
#: The grid uses the first, which gained the most on validation splits. Which method is best depends
#: on the voting, so a grid without any starts the climb on the wrong hill.
_VOTING = (('paa', 0.01), ('none', None), *(('score', iou) for iou in (0.6, 0.7, 0.8, 0.9)))
# Higher exponents shrink the scores, and mmcv's floor of 0.001 would cut recall that mAP rewards.
_MIN_SCORE = 1e-6

#: An index into each axis: method, factor share, voting, scale.
Point = Tuple[int, ...]


class _Method(NamedTuple):
    family: str
    key: str
    tried: Sequence[float]
    value: float
    others: dict[str, Any]

    def __str__(self) -> str:
        return f'{self.family} {"sigma" if self.key == "sigma" else "IoU"} {self.value:g}'


def _methods(ious: Sequence[float]) -> list[_Method]:
    soft = dict(type='soft_nms', min_score=_MIN_SCORE)
    families = (
        ('NMS', 'iou_threshold', ious, dict(type='nms')),
        ('linear Soft-NMS', 'iou_threshold', ious, dict(soft, method='linear')),
        ('Gaussian Soft-NMS', 'sigma', _SIGMAS, dict(soft, method='gaussian')),
        ('Matrix NMS', 'sigma', _MATRIX_SIGMAS, dict(soft, type='matrix_nms')),
        ('WBF', 'iou_threshold', ious, dict(type='wbf')),
    )
    return [
        _Method(family, key, tried, value, others)
        for family, key, tried, others in families
        for value in tried
    ]


class _Space:
    """The settings, each scored at most once, for all fits at a time."""

    def __init__(self, trials: Trials, objective: Objective, plan: Plan, folds: Folds) -> None:
        self._trials, self._objective, self._folds = trials, objective, folds
        self._free = not selects_by_fusion(trials.options)
        self.methods = _methods(plan.nms_iou)
        self.shares = _FACTOR_SHARES if self._free and trials.traits.has_factor else (0.0,)
        self.shape = len(self.methods), len(self.shares), len(_VOTING), len(_SCALES) ** self._free
        self.cells: dict[Point, Cell] = {}
        self._merits: dict[Point, list[float]] = {}

    def exponents(self, share: int, scale: int) -> tuple[float, float]:
        total = _SCALES[scale] * (2 if self._trials.traits.has_factor else 1)
        return round(total * (1 - self.shares[share]), 6), round(total * self.shares[share], 6)

    def merit(self, point: Point, fit: int) -> float:
        if point not in self.cells:
            self._score(point)
        return self._merits[point][fit]

    def best(self, points: Sequence[Point], fit: int) -> Point:
        return points[int(np.argmax([self.merit(point, fit) for point in points]))]

    def climb(self, point: Point, fit: int) -> Point:
        while True:
            moves = [
                (*point[:axis], index, *point[axis + 1 :])
                for axis, size in enumerate(self.shape)
                for index in range(size)
                if axis > 1 or abs(index - point[axis]) == 1
            ]
            before, point = point, self.best([point, *moves], fit)
            if point == before:
                return point

    def _score(self, point: Point) -> None:
        trials, method, (voting, iou) = self._trials, self.methods[point[0]], _VOTING[point[2]]
        nms = other_method(trials, **method.others, **{method.key: method.value})
        setting = changed(trials.start, nms, conf_thr=None, voting=voting, voting_iou=iou)
        if self._free:
            setting = changed(setting, fusion='power', exponents=self.exponents(point[1], point[3]))
        score = self._objective.scorer(trials, trials.outcome(setting, coco=True))
        by_fit = [score(seen) for seen in self._folds.training]
        self._merits[point] = [merit for merit, _ in by_fit]
        a, b = trials.stages(setting).fusion.exponents or (None, None)
        fields = dict(method=str(method), cls_exponent=a, factor_exponent=b)
        self.cells[point] = Cell(setting, *by_fit[-1], dict(fields, voting=voting, voting_iou=iou))


def search_methods(
    trials: Trials, objective: Objective, plan: Plan, folds: Folds
) -> tuple[Grid, dict[str, list[Setting]]]:
    """The grid, and for each step the setting of each fit."""
    space = _Space(trials, objective, plan, folds)
    methods, shares, votings, _ = map(range, space.shape)
    if len(shares) > 1:
        labels = ['{:g}, {:g}'.format(*space.exponents(share, 0)) for share in shares]
        columns, votings = (
            Axis('exponents of class score and factor, with PAA voting', labels),
            range(1),
        )
    else:
        columns = Axis('voting', [f'{name} {iou or ""}'.strip() for name, iou in _VOTING])
    points: list[Point] = list(itertools.product(methods, shares, votings, [0]))

    fits = range(len(folds.training))
    on_grid = [space.best(points, fit) for fit in fits]
    climbed = [space.climb(on_grid[fit], fit) for fit in fits[:-1]]
    # The fit on all images holds none out, so it may also use what the others have tried.
    climbed.append(space.climb(space.best(list(space.cells), fits[-1]), fits[-1]))

    method, share = space.methods[on_grid[-1][0]], on_grid[-1][1]
    edges = []
    if len(method.tried) > 1 and method.value in (method.tried[0], method.tried[-1]):
        edges.append(str(method))
    if share and share == shares[-1]:  # no exponent lies below the other end, 0
        edges.append(f'exponents {columns.labels[share]}')
    rows = Axis('method', list(map(str, space.methods)))
    grid = Grid(rows, columns, list(space.cells.values()), points.index(on_grid[-1]), edges)
    steps = {'grid': on_grid, 'refined': climbed}
    return grid, {name: [space.cells[p].test_cfg for p in best] for name, best in steps.items()}
