"""Search, validate, and decide whether the starting config was beaten."""

from __future__ import annotations

from collections.abc import Iterator

from ..plan import Plan
from ..score.objectives import ByCounts, objective_of
from ..score.trials import Trials, changed, selects_by_fusion
from .folds import Folds
from .methods import search_methods
from .profiles import profile
from .result import Grid, Result, Step
from .thresholds import keeps_method, pooled, search_thresholds

_CUSTOMARY_THRESHOLD = 0.3
_TITLES = {
    'start': 'starting config',
    'fixed': f'starting config, conf_thr {_CUSTOMARY_THRESHOLD}',
    'grid': 'best cell of the grid',
    'single': 'best single threshold',
    'per-class': 'a threshold for each class',
    'caps': 'with max_per_class',
    'refined': 'after climbing from it',
}
#: Less than this is rounding, not a gain.
_NOISE = 1e-9


def search(trials: Trials, plan: Plan | None = None) -> Result:
    """Find the best setting for the stored candidates. It runs no network and writes nothing."""
    plan = plan or Plan()
    objective, folds = objective_of(plan), Folds(trials, plan.folds, plan.seed)
    everything, baselines = folds.training[-1], {'start': trials.start}
    if isinstance(objective, ByCounts):
        grid, searched = search_thresholds(trials, objective, plan, folds)
        baselines['fixed'] = changed(trials.start, conf_thr=_CUSTOMARY_THRESHOLD)
    else:
        grid, searched = search_methods(trials, objective, plan, folds)
    fits = {**{name: [own] * len(folds.training) for name, own in baselines.items()}, **searched}

    start = trials.outcome(trials.start, objective.coco)
    steps, merits, gains = {}, {}, {}
    for name, settings in fits.items():
        fitted = trials.outcome(settings[-1], objective.coco)
        held_out = fitted if name in baselines else folds.held_out(settings, objective)
        merits[name] = objective.scorer(trials, fitted)(everything)[0]
        gains[name] = folds.gain(objective, held_out, start)(everything)
        scores = map(objective.shown, (merits[name], merits['start'] + gains[name]))
        figures = pooled(trials.counts(held_out))
        steps[name] = Step(name, _TITLES[name], settings[-1], next(scores), next(scores), figures)

    best = max(searched, key=merits.__getitem__)
    interval = folds.interval(folds.gain(objective, folds.held_out(fits[best], objective), start))
    kept_start = min(merits[best] - merits['start'], gains[best]) < _NOISE
    before = profile(trials, trials.start)
    notes = list(_notes(trials, plan, grid))
    if merits[best] < 0:
        notes.append(f'No setting reaches the precision {plan.precision:g}.')
    elif merits['start'] + gains[best] < 0:
        notes.append(
            f'On held-out images the precision is {steps[best].held_out_pooled["precision"]:.3f}, '
            'short of the target, and the score is that shortfall. Ask for more to have a margin.'
        )
    if not kept_start and objective.coco:
        notes.append('Scores may be on another scale now: choose anew any threshold set on them.')
    if not kept_start and interval[0] <= 0:
        notes.append('The interval of the gain includes 0: more images would make it surer.')
    return Result(
        plan,
        objective,
        trials,
        grid,
        list(steps.values()),
        steps[best],
        gains[best],
        interval,
        kept_start,
        before,
        before if kept_start else profile(trials, steps[best].test_cfg),
        notes,
    )


def _notes(trials: Trials, plan: Plan, grid: Grid) -> Iterator[str]:
    if grid.edges:
        yield (
            f'The best cell lies on an edge of the grid ({", ".join(grid.edges)}): '
            'a better one may lie beyond it.'
        )
    if plan.objective == 'map':
        if selects_by_fusion(trials.options):
            yield 'The fusion stays as it is, because this head selects candidates by fused score.'
        return
    if not keeps_method(trials):
        yield "The starting config's suppression has no IoU threshold, so the grid uses hard NMS."
    rare = int((trials.objects() < plan.min_objects).sum())
    if rare and plan.refine in ('per-class', 'caps'):
        yield (
            f'Classes with fewer than {plan.min_objects} objects keep the global threshold: '
            f'{rare} of {trials.classes}.'
        )
