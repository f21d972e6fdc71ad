"""The order of a search: fit the steps, select one, calibrate it, and add thresholds."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ..plan import Plan, require_exportable_start
from ..score.objectives import F1, LRP, ByCounts, MeanAP, Objective
from ..score.precision_target import MinimumPrecisions, RecallAtPrecision
from ..score.trials import Setting, Trials, changed
from . import calibrate
from .folds import Fits, Folds
from .grid import search_grid
from .methods import expected_settings, search_methods
from .model_selection import ScoredStep, select_simplest
from .notes import notes
from .offsets import corrected
from .profiles import profile
from .result import DEFAULT_THRESHOLD, StepComparison, TuningResult
from .simplify import has_lowest_min_score, with_highest_min_score
from .targets import meeting_target, minimum_precisions, precision_objectives, target_statuses
from .thresholds import refine, with_minimum_precisions

_TITLES = {
    'start': '{}',
    'fixed': f'{{}} at conf_thr {DEFAULT_THRESHOLD}',
    'tuned': f'tuned.py at conf_thr {DEFAULT_THRESHOLD}',
    'no-margin': 'at the target, with no confidence margin',
    'grid': 'best cell of the grid',
    'single': 'best single threshold',
    'per-class': 'per-class thresholds, with shrinkage',
    'own': 'per-class thresholds, without shrinkage',
    'caps': 'with max_per_class',
    'refined': 'after local search',
    'corrected': 'best step, with corrected boxes',
    'min-score': 'best step, with a higher min_score',
    'floors': 'best step, with the minimum precisions',
    'calibrated': 'best step, calibrated',
}
#: The approximate number of passes over the store for each kind of step, besides the grid.
_THRESHOLD_PASSES, _CALIBRATION_PASSES, _CORRECTION_PASSES = 20, 10, 5


def expected_passes(trials: Trials, plan: Plan) -> int:
    """Estimate how often ``search`` calls ``trials.after_pass``, for the progress bar."""
    passes = len(plan.nms_ious)
    if plan.objective == 'map':
        passes = expected_settings(trials, plan)
        if trials.may_move_boxes:
            passes += _CORRECTION_PASSES
    if calibrate.calibrates(trials, plan):
        passes += _CALIBRATION_PASSES
    return passes + _THRESHOLD_PASSES


def search(trials: Trials, plan: Plan | None = None) -> TuningResult:
    """Find the best ``test_cfg`` for stored candidates. It runs no network and writes no files.

    Args:
        trials: The candidates and their ground truth, such as ``result.trials`` of an earlier run.
        plan: The options of the search. The default optimises thresholds for F1.

    Returns:
        The selected setting, its cross-validated gain, and the scores of every step.
    """
    plan = plan or Plan()
    require_exportable_start(plan, trials.options)
    calibrates = calibrate.calibrates(trials, plan)
    folds, objective = Folds(trials, plan.folds, plan.seed), MeanAP()
    if plan.objective == 'map':
        grid, steps = search_methods(trials, objective, plan, folds)
        selector = _StepSelector(
            trials, objective, folds, dict(start=folds.fixed(trials.start)), steps
        )
        keeps_scores = selector.best.name == 'start'
        if trials.may_move_boxes and trials.has_image_sizes:
            selector.try_step('corrected', corrected(trials, folds, selector.best.fits))
        if any(map(has_lowest_min_score, selector.best.fits)):
            raised = with_highest_min_score(trials, folds, selector.best.fits)
            selector.force_step('min-score', raised)
    else:
        objectives = _threshold_objectives(trials, plan, trials.base)
        grid, cells = search_grid(trials, objectives[0], plan, folds)
        selector = _select_thresholds(trials, plan, folds, objectives, 'grid', cells)
        keeps_scores = False

    calibration = operating_point = None
    if calibrates and not (keeps_scores and _would_hide_boxes(trials, plan, folds)):
        fits = calibrate.calibrated(trials, folds, selector.chosen.fits)
        selector.force_step('calibrated', fits)
        calibration = calibrate.measured(trials, folds, selector.chosen.fits)
    if plan.objective == 'map':
        operating_point = _operating_point(trials, plan, folds, selector.chosen.fits)

    comparison, before = selector.comparison(), profile(trials, trials.start)
    result = TuningResult(
        **vars(comparison),
        plan=plan,
        trials=trials,
        grid=grid,
        before=before,
        after=before if comparison.kept_start else profile(trials, comparison.test_cfg),
        calibration=calibration,
        operating_point=operating_point,
        notes=[],
    )
    result.notes.extend(notes(result, folds))
    return result


class _StepSelector:
    """Model selection among the steps of a search.

    Args:
        baselines: The gain is measured against the last of these.
        steps: The fits of each step, from simple to complex.
        report_only: The names of steps that are reported but never selected.
    """

    def __init__(
        self,
        trials: Trials,
        objective: Objective,
        folds: Folds,
        baselines: Mapping[str, Fits],
        steps: Mapping[str, Fits],
        report_only: tuple[str, ...] = (),
    ) -> None:
        self._trials, self._objective, self._folds = trials, objective, folds
        self._entries = [self._entry(name, fits) for name, fits in {**baselines, **steps}.items()]
        self._baseline = self._entries[len(baselines) - 1]
        eligible = [entry for entry in self._entries if entry.name not in report_only]
        if isinstance(objective, RecallAtPrecision):
            eligible = meeting_target(objective, eligible)
        # The local search's setting is no more complex than the grid's, so it takes precedence.
        if 'refined' in steps:
            eligible.insert(1, eligible.pop())
        self.best = self.chosen = select_simplest(eligible)
        self._minimums: dict[int, RecallAtPrecision] = {}

    def _entry(self, name: str, fits: Fits) -> ScoredStep:
        return ScoredStep(self._trials, self._objective, self._folds, name, fits)

    def try_step(self, name: str, fits: Fits) -> None:
        """Add a step that builds on the best one, and select it if it is clearly better."""
        self._entries.append(self._entry(name, fits))
        self.best = self.chosen = select_simplest([self.best, self._entries[-1]])

    def force_step(self, name: str, fits: Fits) -> None:
        """Add a step that builds on the best one, and select it whatever its score."""
        self.chosen = self._entry(name, fits)
        self._entries.append(self.chosen)

    def enforce(self, minimums: MinimumPrecisions) -> None:
        """Enforce minimum precisions on the best step, whatever they cost."""
        self._minimums = dict(minimums.minimums)
        fits = with_minimum_precisions(self._trials, minimums, self._folds, self.best.fits)
        self.force_step('floors', fits)
        self.best = self.chosen

    def comparison(self) -> StepComparison:
        start = 'results as given' if self._trials.finished else 'starting config'
        steps = {entry: entry.step(_TITLES[entry.name].format(start)) for entry in self._entries}
        return StepComparison(
            self._objective,
            list(steps.values()),
            steps[self._baseline],
            steps[self.best],
            steps[self.chosen],
            *self._folds.gain(self.chosen.scorer, self._baseline.scorer),
            target_statuses(self._objective, self._minimums, self.chosen, self._trials.class_names),
        )


def _would_hide_boxes(trials: Trials, plan: Plan, folds: Folds) -> bool:
    """Whether calibrating the starting config by default would not improve its F1 at 0.3."""
    if plan.calibrate:
        return False
    evaluated, weights = (
        trials.outcome(changed(trials.start, conf_thr=None)).evaluated(),
        folds.training[-1],
    )
    before, after = (
        calibrate.default_threshold_f1(trials, evaluated, weights, flag) for flag in (False, True)
    )
    return after <= before


def _threshold_objectives(trials: Trials, plan: Plan, setting: Setting) -> tuple[ByCounts, ...]:
    """The objective and, for a precision target, the same without a margin."""
    if plan.has_precision_target:
        return precision_objectives(trials, plan, setting)
    return (F1(plan.beta or 1.0) if plan.threshold_objective == 'f1' else LRP(),)


def _select_thresholds(
    trials: Trials,
    plan: Plan,
    folds: Folds,
    objectives: tuple[ByCounts, ...],
    name: str,
    first: Fits,
) -> _StepSelector:
    """Select among the baselines, the first step and its refinements."""
    baselines = dict(start=folds.fixed(trials.start))
    start_thresholds = trials.options.stages.limits.conf_thr.tolist()
    if -np.inf in start_thresholds:
        thresholds = [
            DEFAULT_THRESHOLD if value == -np.inf else float(f'{value:.7g}')
            for value in start_thresholds
        ]
        fixed = changed(trials.start, conf_thr=thresholds if len(thresholds) > 1 else thresholds[0])
        baselines['fixed'] = folds.fixed(fixed)
    steps = {name: first, **refine(trials, objectives[0], plan, folds, first)}
    if len(objectives) > 1 and plan.refine != 'grid':
        without_margin = refine(trials, objectives[1], plan, folds, first)
        steps = {'no-margin': without_margin['own' if plan.each_class else 'single'], **steps}
    # An operating point must build on tuned.py, so its baselines cannot be selected.
    report_only = ('no-margin', *(baselines if name == 'tuned' else ()))
    selector = _StepSelector(trials, objectives[0], folds, baselines, steps, report_only)
    minimums = minimum_precisions(trials, plan, selector.best.fits[-1])
    if minimums:
        selector.enforce(MinimumPrecisions(objectives[0], minimums))
    return selector


def _operating_point(trials: Trials, plan: Plan, folds: Folds, fits: Fits) -> StepComparison:
    objectives = _threshold_objectives(trials, plan, changed(fits[-1], conf_thr=None))
    at_default = [changed(setting, conf_thr=DEFAULT_THRESHOLD) for setting in fits]
    return _select_thresholds(trials, plan, folds, objectives, 'tuned', at_default).comparison()
