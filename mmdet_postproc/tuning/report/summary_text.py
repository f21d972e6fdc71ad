"""A result in plain sentences, for the terminal and the top of the page."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ...core.config.describe import first_classes
from ...core.stages.order import Stages
from ..score.objectives import F1, POOLED, f1, ratio
from ..score.trials import Trials
from ..search.result import DEFAULT_THRESHOLD, Step, StepComparison, TargetStatus, TuningResult


def outline(result: TuningResult) -> Iterator[tuple[str, list[str]]]:
    """Yield the name of each written config, with sentences on its settings and its gain."""
    trials, point = result.trials, result.operating_point
    start, tuned = trials.stages(trials.start), trials.stages(result.test_cfg)
    yield 'tuned.py', [_settings(trials, start, tuned), *_gain_sentences(result)]
    if point is not None:
        added = _settings(trials, tuned, trials.stages(point.test_cfg), 'Adds to tuned.py')
        yield 'operating_point.py', [added, *_gain_sentences(point)]


def about_scores(result: TuningResult) -> Iterator[str]:
    """What the scores of tuned.py mean, for the page."""
    if result.calibration is not None:
        before, after = (bins.error for bins in result.calibration)
        yield (
            'Scores now estimate the probability of a true positive: the calibration error on '
            f'held-out images is {after:.3f}, against {before:.3f} before (all classes pooled).'
        )
    point = result.operating_point
    if point is not None:
        at_default = (point.baseline, point.step('tuned'))
        before, after = (_mean_f1(step) for step in at_default if step is not None)
        yield (
            f'At conf_thr {DEFAULT_THRESHOLD}, its held-out F1 is {after:.3f}, against '
            f'{before:.3f} for the {point.baseline.title} ({F1.averaging}).'
        )


def _mean_f1(step: Step) -> float:
    counts = step.held_out_counts
    return float(ratio(f1(counts).sum(), np.count_nonzero(counts[:, -1])))


def _gain_sentences(comparison: StepComparison) -> Iterator[str]:
    chosen, baseline, objective = comparison.chosen, comparison.baseline, comparison.objective
    yield from _target_sentences(comparison.precision_targets)
    if comparison.has_precision_target:
        yield (
            f'On held-out images it has {_precision_and_recall(chosen)}, against '
            f'{_precision_and_recall(baseline)} for the {baseline.title} ({POOLED}).'
        )
        no_margin = comparison.step('no-margin')
        if no_margin is not None and no_margin.held_out > chosen.held_out:
            yield (
                f'The confidence margin costs {no_margin.held_out - chosen.held_out:.3f} of '
                f'recall: without it the result is {_precision_and_recall(no_margin)}.'
            )
    elif comparison.best is baseline:
        yield (
            f'On held-out images nothing clearly beats the {baseline.title}, whose '
            f'{objective.title} is {baseline.held_out:.4f} ({objective.averaging}).'
        )
    else:
        low, high = comparison.interval
        yield (
            f'On held-out images its {objective.title} ({objective.averaging}) is '
            f'{chosen.held_out:.4f}, against {baseline.held_out:.4f} for the {baseline.title}: a '
            f'gain of {comparison.gain:+.4f} (95% interval {low:+.4f} to {high:+.4f}).'
        )


def _precision_and_recall(step: Step) -> str:
    return 'precision {precision:.3f} at recall {recall:.3f}'.format(**step.held_out_pooled)


def _target_sentences(statuses: Sequence[TargetStatus]) -> Iterator[str]:
    met = [status for status in statuses if status.is_met]
    missed = [status for status in statuses if not status.is_met]
    missed.sort(key=lambda status: -status.objects)
    if met:
        targets = list(map(_target, met))
        yield f'Expected on new images: a precision of at least {first_classes(targets)}.'
    if missed:
        targets = [f'{_target(status)} (lower bound {status.lower_bound:.2f})' for status in missed]
        yield (
            f'Cannot confirm a precision of {first_classes(targets)}: there is too little data, '
            'or the detector does not reach it. The threshold with the highest lower bound is '
            'used instead. More labelled images would narrow the margin.'
        )


def _target(status: TargetStatus) -> str:
    name = 'all classes together' if status.class_name is None else status.class_name
    return f'{status.target:g} for {name}'


def _settings(trials: Trials, before: Stages, after: Stages, verb: str = 'Chosen') -> str:
    """Describe the stages that differ."""
    by_frequency = np.argsort(-trials.objects(), kind='stable').tolist()
    names = {n: trials.class_names[n] for n in by_frequency if trials.reported_labels[n] == n}
    old, new = (
        {key: phrase for stage in stages for key, phrase in stage.summary(names).items()}
        for stages in (before, after)
    )
    parts = [new.get(key, f'no {key}') for key in {**new, **old} if old.get(key) != new.get(key)]
    return f'{verb}: {"; ".join(parts) or "no change"}.'
