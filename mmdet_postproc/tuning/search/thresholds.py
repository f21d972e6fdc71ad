"""The steps after the grid: a single threshold, per-class thresholds, and per-class caps."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...core.config.traits import UNLIMITED
from ..plan import Plan
from ..score.objectives import ByCounts
from ..score.precision_target import MinimumPrecisions, RecallAtPrecision
from ..score.trials import Outcome, Setting, Trials, changed
from .folds import Fits, Folds
from .ranked import RankedDetections


def refine(
    trials: Trials, objective: ByCounts, plan: Plan, folds: Folds, starts: Fits
) -> dict[str, Fits]:
    """Return each step's fits. ``starts`` have one ``conf_thr`` for all classes."""
    if plan.refine == 'grid':
        return {}
    fits: list[dict[str, Setting]] = [{} for _ in starts]
    for base, outcome, fit_indices in folds.each_distinct(
        [changed(s, conf_thr=None) for s in starts]
    ):
        outcome = by_class_and_score(outcome)
        for fit in fit_indices:
            ranked = RankedDetections(trials, objective, outcome, folds.training[fit])
            conf_thr = starts[fit]['postproc']['conf_thr']
            fits[fit].update(refinements(trials, plan, base, ranked, conf_thr))
    return {name: [fit[name] for fit in fits] for name in fits[0]}


def with_minimum_precisions(
    trials: Trials, minimums: MinimumPrecisions, folds: Folds, fits: Fits
) -> Fits:
    """Change the thresholds of the classes that miss their minimum precision."""
    result, no_caps = list(fits), [UNLIMITED] * trials.classes
    has_minimum = np.isin(np.arange(trials.classes), list(minimums.minimums))
    for base, outcome, fit_indices in folds.each_distinct(
        [changed(s, conf_thr=None) for s in fits]
    ):
        outcome = by_class_and_score(outcome)
        for fit in fit_indices:
            ranked = RankedDetections(trials, minimums, outcome, folds.training[fit])
            conf_thr = np.broadcast_to(
                trials.stages(fits[fit]).limits.conf_thr.clip(0), trials.classes
            )
            current = [float(str(value)) for value in conf_thr]  # as float32 prints them
            thresholds = ranked.best_per_class(current, no_caps, has_minimum)
            result[fit] = trials.with_tables(base, conf_thr=thresholds)
    return result


def by_class_and_score(outcome: Outcome) -> Outcome:
    return outcome.take(np.lexsort((-outcome.scores, outcome.labels)))


def refinements(
    trials: Trials, plan: Plan, base: Setting, ranked: RankedDetections, conf_thr: float
) -> Iterator[tuple[str, Setting]]:
    """The name and the setting of each step, for one fit."""
    single = ranked.best_single(conf_thr)
    yield 'single', changed(base, conf_thr=single)
    if 'per-class' not in plan.refinements:
        return

    thresholds = [single] * trials.classes
    if not isinstance(ranked.objective, RecallAtPrecision):
        thresholds = ranked.break_even(single)
        yield 'per-class', trials.with_tables(base, conf_thr=thresholds)
    has_class_targets = plan.has_precision_target and plan.each_class
    # Counted on all images, so that the folds validate the same classes that the final fit tunes.
    tunable = trials.objects() >= (0 if has_class_targets else plan.min_objects)
    thresholds = ranked.best_per_class(thresholds, [UNLIMITED] * trials.classes, tunable)
    setting = trials.with_tables(base, conf_thr=thresholds)
    yield 'own', setting
    if 'caps' not in plan.refinements:
        return

    caps = ranked.best_caps(thresholds, tunable)
    if min(caps) < UNLIMITED:
        thresholds = ranked.best_per_class(thresholds, caps, tunable)
        start_caps = trials.options.stages.limits.max_per_class
        caps = np.minimum(caps, start_caps).tolist() if len(start_caps) else caps
        limits = [-1 if cap == UNLIMITED else cap for cap in caps]
        setting = trials.with_tables(base, conf_thr=thresholds, max_per_class=limits)
    yield 'caps', setting
