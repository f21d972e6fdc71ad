"""The order of a search: make the steps, let them compete, calibrate, and add thresholds."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ..plan import Plan, require_exportable_start
from ..score.objectives import F1, LRP, ByCounts, MeanAP, Objective
from ..score.precision_target import PrecisionFloors, RecallAtPrecision
from ..score.trials import Setting, Trials, changed
from . import calibrate
from .contest import Entry, winner
from .correct import corrected
from .folds import Fits, Folds
from .grid import search_grid
from .methods import expected_settings, search_methods
from .notes import notes
from .profiles import profile
from .promise import precision_floors, precision_objectives, promises, trustworthy
from .result import USUAL_THRESHOLD, Choice, Result
from .simplify import has_lowest_min_score, with_highest_min_score
from .thresholds import refine, with_floors

_TITLES = {
    'start': '{}',
    'fixed': f'{{}} at conf_thr {USUAL_THRESHOLD}',
    'tuned': f'tuned.py at conf_thr {USUAL_THRESHOLD}',
    'no-margin': 'aiming at the target with no margin',
    'grid': 'best cell of the grid',
    'single': 'best single threshold',
    'per-class': 'thresholds by class, sharing data',
    'own': 'thresholds by class, each on its own',
    'caps': 'with max_per_class',
    'refined': 'after climbing from it',
    'corrected': 'the winner, with corrected boxes',
    'min-score': 'the winner, with a higher min_score',
    'floors': 'the winner, with the precision floors',
    'calibrated': 'the winner, calibrated',
}
#: About how often the images are run besides the grid, for each kind of step.
_THRESHOLD_PASSES, _CALIBRATION_PASSES, _CORRECTION_PASSES = 20, 10, 5


def expected_passes(trials: Trials, plan: Plan) -> int:
    """About how often ``search`` will call ``trials.after_pass``."""
    grid = len(plan.nms_iou)
    if plan.objective == 'map':
        grid = expected_settings(trials, plan) + _CORRECTION_PASSES * trials.may_move_boxes
    return grid + _THRESHOLD_PASSES + _CALIBRATION_PASSES * calibrate.calibrates(trials, plan)


def search(trials: Trials, plan: Plan | None = None) -> Result:
    """Find the best setting for the stored candidates. It runs no network and writes nothing."""
    plan = plan or Plan()
    require_exportable_start(plan, trials.options)
    calibrates = calibrate.calibrates(trials, plan)
    folds, objective = Folds(trials, plan.folds, plan.seed), MeanAP()
    if plan.objective == 'map':
        grid, steps = search_methods(trials, objective, plan, folds)
        contest = _Contest(trials, objective, folds, dict(start=folds.fixed(trials.start)), steps)
        keeps_scores = contest.best.name == 'start'
        if trials.may_move_boxes and trials.has_image_sizes:
            contest.challenge('corrected', corrected(trials, folds, contest.best.fits))
        if any(map(has_lowest_min_score, contest.best.fits)):
            raised = with_highest_min_score(trials, folds, contest.best.fits)
            contest.replace_winner('min-score', raised)
    else:
        objectives = _threshold_objectives(trials, plan, trials.base)
        grid, cells = search_grid(trials, objectives[0], plan, folds)
        contest = _threshold_contest(trials, plan, folds, objectives, 'grid', cells)
        keeps_scores = False

    calibration = operating_point = None
    if calibrates and not (keeps_scores and _would_hide_boxes(trials, plan, folds)):
        fits = calibrate.calibrated(trials, folds, contest.chosen.fits)
        contest.replace_winner('calibrated', fits)
        calibration = calibrate.measured(trials, folds, contest.chosen.fits)
    if plan.objective == 'map':
        operating_point = _operating_point(trials, plan, folds, contest.chosen.fits)

    choice, before = contest.choice(), profile(trials, trials.start)
    result = Result(
        **vars(choice),
        plan=plan,
        trials=trials,
        grid=grid,
        before=before,
        after=before if choice.kept_start else profile(trials, choice.test_cfg),
        calibration=calibration,
        operating_point=operating_point,
        notes=[],
    )
    result.notes.extend(notes(result, folds))
    return result


class _Contest:
    """``baselines`` are what the gain is measured from, and ``steps`` go from simple to complex.

    Entries of a name in ``onlookers`` are shown, and cannot win.
    """

    def __init__(
        self,
        trials: Trials,
        objective: Objective,
        folds: Folds,
        baselines: Mapping[str, Fits],
        steps: Mapping[str, Fits],
        onlookers: tuple[str, ...] = (),
    ) -> None:
        self._trials, self._objective, self._folds = trials, objective, folds
        self._entries = [self._entry(*each) for each in {**baselines, **steps}.items()]
        self._baseline = self._entries[len(baselines) - 1]
        rivals = [entry for entry in self._entries if entry.name not in onlookers]
        if isinstance(objective, RecallAtPrecision):
            rivals = trustworthy(objective, rivals)
        # A climb ends at a setting with the same keys as the grid's, which is thus no simpler.
        if 'refined' in steps:
            rivals.insert(1, rivals.pop())
        self.best = self.chosen = winner(rivals)
        self._floors: dict[int, RecallAtPrecision] = {}

    def _entry(self, name: str, fits: Fits) -> Entry:
        return Entry(self._trials, self._objective, self._folds, name, fits)

    def challenge(self, name: str, fits: Fits) -> None:
        """Add a step that builds on the winner, and takes its place if it is clearly better."""
        self._entries.append(self._entry(name, fits))
        self.best = self.chosen = winner([self.best, self._entries[-1]])

    def replace_winner(self, name: str, fits: Fits) -> None:
        self.chosen = self._entry(name, fits)
        self._entries.append(self.chosen)

    def hold_to(self, floors: PrecisionFloors) -> None:
        """Give the winner these floors, whatever they cost."""
        self._floors = dict(floors.floors)
        fits = with_floors(self._trials, floors, self._folds, self.best.fits)
        self.replace_winner('floors', fits)
        self.best = self.chosen

    def choice(self) -> Choice:
        start = 'results as given' if self._trials.finished else 'starting config'
        steps = {e: e.step(_TITLES[e.name].format(start)) for e in self._entries}
        return Choice(
            self._objective,
            list(steps.values()),
            steps[self._baseline],
            steps[self.best],
            steps[self.chosen],
            *self._folds.gain(self.chosen.scorer, self._baseline.scorer),
            promises(self._objective, self._floors, self.chosen, self._trials.class_names),
        )


def _would_hide_boxes(trials: Trials, plan: Plan, folds: Folds) -> bool:
    """Whether calibrating the start's scores, unasked, would do worse at 0.3."""
    if plan.calibrate:
        return False
    judged, seen = trials.outcome(changed(trials.start, conf_thr=None)).judged(), folds.training[-1]
    before, after = (calibrate.usual_f1(trials, judged, seen, flag) for flag in (False, True))
    return after <= before


def _threshold_objectives(trials: Trials, plan: Plan, setting: Setting) -> tuple[ByCounts, ...]:
    """The objective and, for a precision target, the same without a margin."""
    if plan.has_precision_target:
        return precision_objectives(trials, plan, setting)
    return (F1(plan.beta) if plan.threshold_objective == 'f1' else LRP(),)


def _threshold_contest(
    trials: Trials,
    plan: Plan,
    folds: Folds,
    objectives: tuple[ByCounts, ...],
    name: str,
    first: Fits,
) -> _Contest:
    """Between the first step, its refinements, and what a user would do without the tuner."""
    baselines = dict(start=folds.fixed(trials.start))
    own = trials.options.stages.limits.conf_thr.tolist()
    if -np.inf in own:
        usual = [USUAL_THRESHOLD if each == -np.inf else float(f'{each:.7g}') for each in own]
        fixed = changed(trials.start, conf_thr=usual if len(usual) > 1 else usual[0])
        baselines['fixed'] = folds.fixed(fixed)
    steps = {name: first, **refine(trials, objectives[0], plan, folds, first)}
    if len(objectives) > 1 and plan.refine != 'grid':
        reckless = refine(trials, objectives[1], plan, folds, first)
        steps = {'no-margin': reckless['own' if plan.each_class else 'single'], **steps}
    # An operating point must lie on top of tuned.py, so there the baselines cannot win.
    onlookers = ('no-margin', *(baselines if name == 'tuned' else ()))
    contest = _Contest(trials, objectives[0], folds, baselines, steps, onlookers)
    floors = precision_floors(trials, plan, contest.best.fits[-1])
    if floors:
        contest.hold_to(PrecisionFloors(objectives[0], floors))
    return contest


def _operating_point(trials: Trials, plan: Plan, folds: Folds, fits: Fits) -> Choice:
    objectives = _threshold_objectives(trials, plan, changed(fits[-1], conf_thr=None))
    usual = [changed(setting, conf_thr=USUAL_THRESHOLD) for setting in fits]
    return _threshold_contest(trials, plan, folds, objectives, 'tuned', usual).choice()
