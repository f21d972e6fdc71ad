"""A result in plain sentences, for the terminal and the top of the page."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ...core.config.describe import first_classes
from ...core.stages.order import Stages
from ..score.objectives import F1, POOLED, f1, ratio
from ..score.trials import Trials
from ..search.result import USUAL_THRESHOLD, Choice, Promise, Result, Step


def outline(result: Result) -> Iterator[tuple[str, list[str]]]:
    """For each config that is written: its name, what it sets, and what that brings."""
    trials, point = result.trials, result.operating_point
    start, tuned = trials.stages(trials.start), trials.stages(result.test_cfg)
    yield 'tuned.py', [_settings(trials, start, tuned), *_verdict(result)]
    if point is not None:
        added = _settings(trials, tuned, trials.stages(point.test_cfg), 'Adds to tuned.py')
        yield 'operating_point.py', [added, *_verdict(point)]


def about_scores(result: Result) -> Iterator[str]:
    """What the scores of tuned.py mean, for the page."""
    if result.calibration is not None:
        before, after = (bins.error for bins in result.calibration)
        yield (
            'A score now tells what share of such boxes is right: on held-out images it is off by '
            f'{after:.3f} on average, against {before:.3f} before (the calibration error, all '
            'classes pooled).'
        )
    point = result.operating_point
    if point is not None:
        usual = (point.baseline, point.step('tuned'))
        before, after = (_mean_f1(step) for step in usual if step is not None)
        yield (
            f'Cut at {USUAL_THRESHOLD}, it has a held-out F1 of {after:.3f}, against {before:.3f} '
            f'for the {point.baseline.title} ({F1.averaging}).'
        )


def _mean_f1(step: Step) -> float:
    counts = step.held_out_counts
    return float(ratio(f1(counts).sum(), np.count_nonzero(counts[:, -1])))


def _verdict(choice: Choice) -> Iterator[str]:
    chosen, baseline, (low, high) = choice.chosen, choice.baseline, choice.interval
    yield from _promises(choice.promises)
    if choice.has_precision_target:
        yield (
            f'On held-out images it has {_pair(chosen)}, against {_pair(baseline)} for the '
            f'{baseline.title} ({POOLED}).'
        )
        bare = choice.step('no-margin')
        if bare is not None and bare.held_out > chosen.held_out:
            yield (
                f'The margin for chance costs {bare.held_out - chosen.held_out:.3f} of recall: '
                f'without it there is {_pair(bare)}.'
            )
    elif choice.best is baseline:
        yield (
            f'On held-out images nothing clearly beats the {baseline.title}, whose '
            f'{choice.objective.title} is {baseline.held_out:.4f} ({choice.objective.averaging}).'
        )
    else:
        yield (
            f'On held-out images its {choice.objective.title} ({choice.objective.averaging}) is '
            f'{chosen.held_out:.4f}, against {baseline.held_out:.4f} for the {baseline.title}: a '
            f'gain of {choice.gain:+.4f} (95% interval {low:+.4f} to {high:+.4f}).'
        )


def _pair(step: Step) -> str:
    return 'precision {precision:.3f} at recall {recall:.3f}'.format(**step.held_out_pooled)


def _promises(promises: Sequence[Promise]) -> Iterator[str]:
    made = [each for each in promises if each.is_made]
    open_ = sorted((each for each in promises if not each.is_made), key=lambda p: -p.objects)
    if made:
        targets = [f'{each.target:g} for {_whom(each)}' for each in made]
        yield f'Promised on new images: a precision of at least {first_classes(targets)}.'
    if open_:
        targets = [f'{p.target:g} for {_whom(p)} (only {p.assured:.2f} is sure)' for p in open_]
        yield (
            f'Cannot promise a precision of {first_classes(targets)}: the data is too small, or '
            'the detector does not reach it. The surest threshold is used instead. More labelled '
            'images narrow the margin.'
        )


def _whom(promise: Promise) -> str:
    return 'all classes together' if promise.class_name is None else promise.class_name


def _settings(trials: Trials, before: Stages, after: Stages, verb: str = 'Chosen') -> str:
    """The stages that differ."""
    commonest_first = np.argsort(-trials.objects(), kind='stable').tolist()
    names = {n: trials.class_names[n] for n in commonest_first if trials.reported_labels[n] == n}
    old, new = (
        {key: phrase for stage in stages for key, phrase in stage.summary(names).items()}
        for stages in (before, after)
    )
    parts = [new.get(key, f'no {key}') for key in {**new, **old} if old.get(key) != new.get(key)]
    return f'{verb}: {"; ".join(parts) or "no change"}.'
