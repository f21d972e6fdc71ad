"""The search for mAP: the suppression method, consensus, fusion exponents and voting.

A grid search over method and consensus comes first. A local search (coordinate ascent) then starts
from the best cell and optimises one parameter at a time, until none improves.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from ..plan import Plan
from ..score.objectives import Objective
from ..score.trials import Outcome, Setting, Trials, changed, selects_by_fusion
from .calibrate import calibrates, default_threshold_f1
from .folds import Fits, Folds
from .grid import other_method
from .result import Axis, Cell, SearchGrid
from .simplify import LOWEST_MIN_SCORE, without_defaults

_CONSENSUS = (0.0, 0.25, 0.5, 0.75, 1.0)
# The grid uses the first factor weight, scale and voting, which did well on validation splits. The
# best method depends on the voting, so a grid without voting would lead to a poor local optimum.
#: b / (a + b) of cls^a * factor^b.
_FACTOR_WEIGHTS = (0.4, 0.0, 0.2, 0.3, 0.5, 0.6, 0.7, 0.85, 1.0)
#: a + b, relative to its default. It preserves the ranking, but changes score decay and voting.
_SCALES = (1.0, 0.5, 1.5, 2.0)
_VOTING = (('paa', 0.01), ('none', None), *(('score', iou) for iou in (0.6, 0.7, 0.8, 0.9)))
_SIGMAS = (0.1, 0.2, 0.3, 0.5, 0.8)
_MATRIX_SIGMAS = (2.0, 4.0, 8.0)
#: Consensus can push the scores of a class of small objects below the others, which one shared
#: calibration cannot undo. So a setting is penalised by this much mAP for each point of F1 at 0.3
#: that it loses against the starting config.
_F1_PENALTY = 1.0
_MAX_THREADS = 4  # the work between kernels takes the GIL
#: About how many detections the settings that are scored concurrently may hold in memory.
_DETECTIONS_AT_ONCE = 10_000_000
#: A subsample with this many images and objects is enough to fit these few parameters.
_ENOUGH_IMAGES, _ENOUGH_OBJECTS = 1500, 10_000
#: About how many settings the local search tries in addition to the grid.
_LOCAL_SEARCH_SETTINGS = 150


class _Point(NamedTuple):
    """An index into each parameter's values, in the order of the local search."""

    factor_weight: int = 0
    voting: int = 0
    scale: int = 0
    consensus: int = 0
    method: int = 0


def _batches(points: Sequence[_Point], size: int) -> Iterator[list[_Point]]:
    """Group points with the same fusion and consensus into batches of at most ``size``."""
    groups: dict[_Point, list[_Point]] = {}
    for point in points:
        groups.setdefault(point._replace(method=0, voting=0), []).append(point)
    for group in groups.values():
        yield from (group[start : start + size] for start in range(0, len(group), size))


class _Method(NamedTuple):
    family: str
    key: str
    choices: Sequence[float]
    value: float
    fixed_params: Mapping[str, object]

    def __str__(self) -> str:
        if not self.fixed_params:
            return self.family
        return f'{self.family} {"sigma" if self.key == "sigma" else "IoU"} {self.value:g}'


def _methods(trials: Trials, plan: Plan) -> list[_Method]:
    soft, ious = dict(type='soft_nms', min_score=LOWEST_MIN_SCORE), plan.nms_ious
    families = (
        ('NMS', 'iou_threshold', ious, dict(type='nms')),
        ('linear Soft-NMS', 'iou_threshold', ious, dict(soft, method='linear')),
        ('Gaussian Soft-NMS', 'sigma', _SIGMAS, dict(soft, method='gaussian')),
        ('Matrix NMS', 'sigma', _MATRIX_SIGMAS, dict(soft, type='matrix_nms')),
        ('WBF', 'iou_threshold', ious, dict(type='wbf')),
    )
    methods = [
        _Method(family, key, choices, value, fixed_params)
        for family, key, choices, fixed_params in families
        for value in choices
        if family != 'WBF' or (trials.may_move_boxes and not plan.exportable)
    ]
    if trials.options.stages.suppression is None:
        methods.insert(0, _Method('none', '', (), 0, {}))
    return methods


def _consensus(trials: Trials) -> Sequence[float]:
    """The consensus weights to try.

    A results file lacks the overlapping candidates that consensus, voting and WBF use in a head, so
    their effect on the file would not predict their effect in a config.
    """
    return _CONSENSUS[:1] if trials.finished or trials.is_rescored else _CONSENSUS


def expected_settings(trials: Trials, plan: Plan) -> int:
    """Estimate how many settings ``search_methods`` scores."""
    grid = len(_methods(trials, plan)) * len(_consensus(trials))
    return grid + _LOCAL_SEARCH_SETTINGS if len(_consensus(trials)) > 1 else grid


class _Space:
    """The search space. Each setting is scored at most once, for all fits together."""

    def __init__(self, trials: Trials, objective: Objective, plan: Plan, folds: Folds) -> None:
        self._trials, self._objective, self._folds = trials, objective, folds
        # A head with custom prediction code and no factor may already have fused one into its
        # scores.
        may_fuse = trials.traits.shares_cfg and not trials.traits.has_factor
        is_fixed = trials.finished or trials.is_rescored
        self._tunes_fusion = not (is_fixed or may_fuse or selects_by_fusion(trials.options))
        self.methods = _methods(trials, plan)
        self._voting = _VOTING if trials.may_move_boxes else ((None, None),)
        self._factor_weights = (
            _FACTOR_WEIGHTS if self._tunes_fusion and trials.traits.has_factor else (0.0,)
        )
        scales = _SCALES if self._tunes_fusion else _SCALES[:1]
        axes = self._factor_weights, self._voting, scales, _consensus(trials), self.methods
        self._sizes = _Point(*map(len, axes))
        self._start_f1 = []
        if calibrates(trials, plan):
            start = trials.outcome(changed(trials.start, conf_thr=None)).evaluated()
            self._start_f1 = [
                default_threshold_f1(trials, start, weights, False) for weights in folds.training
            ]
        #: For each fit, the best merit so far. The F1 penalty is skipped for settings below it.
        self._best_merits = [-np.inf] * len(folds.training)
        self.cells: dict[_Point, Cell] = {}
        self._merits: dict[_Point, list[float]] = {}

    def best(self, points: Sequence[_Point], fit: int) -> _Point:
        """The best point for this fit. Ties go to the first."""
        new = [point for point in dict.fromkeys(points) if point not in self.cells]
        trials, limits = self._trials, self._trials.options.stages.limits
        detections = trials.images * min(limits.max_per_img, trials.mean_candidates)
        at_once = max(int(_DETECTIONS_AT_ONCE / max(detections, 1)), 1)
        threads = min(os.cpu_count() or 1, _MAX_THREADS, at_once)
        batches = _batches(new, min(at_once // threads, -(-len(new) // threads)))
        with ThreadPoolExecutor(threads) as pool:
            scored = dict(itertools.chain.from_iterable(pool.map(self._score, batches)))
        for point in new:
            self.cells[point], self._merits[point] = scored[point]
        best = max(points, key=lambda point: self._merits[point][fit])
        self._best_merits[fit] = self._merits[best][fit]
        return best

    def local_search(self, point: _Point, fit: int) -> _Point:
        """Coordinate ascent from ``point``."""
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
        nms = {**method.fixed_params, method.key: method.value}
        setting = changed(
            trials.base,
            other_method(trials, **nms) if method.fixed_params else None,
            calibration=None,
            consensus=_CONSENSUS[point.consensus] or None,
            voting=voting,
            voting_iou=iou,
        )
        if not self._tunes_fusion:
            return setting
        total = _SCALES[point.scale] * (2 if trials.traits.has_factor else 1)
        b = total * self._factor_weights[point.factor_weight]
        return changed(setting, fusion='power', exponents=(round(total - b, 6), round(b, 6)))

    def _score(self, batch: Sequence[_Point]) -> list[tuple[_Point, tuple[Cell, list[float]]]]:
        settings = list(map(self._setting, batch))
        outcomes = self._trials.outcomes(settings, coco=True)
        return list(zip(batch, map(self._cell, batch, settings, outcomes)))

    def _cell(self, point: _Point, setting: Setting, outcome: Outcome) -> tuple[Cell, list[float]]:
        """The cell on all images, and its merit for each fit."""
        score = self._objective.scorer(self._trials, outcome)
        by_fit = [score(weights) for weights in self._folds.training]
        merits, evaluated = [merit for merit, _ in by_fit], outcome.evaluated()
        for fit, (start_f1, weights) in enumerate(zip(self._start_f1, self._folds.training)):
            if merits[fit] >= self._best_merits[fit]:
                lost = start_f1 - default_threshold_f1(
                    self._trials, evaluated, weights, calibrate=True
                )
                merits[fit] -= _F1_PENALTY * max(lost, 0)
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
) -> tuple[SearchGrid, dict[str, Fits]]:
    """Run the grid search and the local search. Return the grid, and each step's fits."""
    fraction = max(_ENOUGH_IMAGES / trials.images, _ENOUGH_OBJECTS / len(trials.object_labels))
    if fraction < 1:
        trials, folds = folds.part(fraction)
    space = _Space(trials, objective, plan, folds)
    rows = Axis('method', list(map(str, space.methods)))
    title = 'consensus, with PAA voting' if trials.may_move_boxes else 'consensus'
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
    refined = [space.local_search(on_grid[fit], fit) for fit in fits[:-1]]
    # The final fit holds out no images, so it may start from any setting that the others tried.
    refined.append(space.local_search(space.best(list(space.cells), fits[-1]), fits[-1]))

    # Consensus is never on an edge: its values span its whole range.
    method = space.methods[on_grid[-1].method]
    on_edge = len(method.choices) > 1 and method.value in (method.choices[0], method.choices[-1])
    cells, edges = list(space.cells.values()), [str(method)] if on_edge else []
    grid = SearchGrid(rows, columns, cells, points.index(on_grid[-1]), edges, trials.images)
    steps = {'grid': on_grid} if has_one_column else {'grid': on_grid, 'refined': refined}
    return grid, {
        name: [without_defaults(trials, space.cells[point].test_cfg) for point in best]
        for name, best in steps.items()
    }
