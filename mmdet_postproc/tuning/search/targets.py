"""Precision targets: their objectives, the steps that meet them, and their status in the result."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ...core.config import values
from ...core.config.per_class import Classes
from ..plan import Plan
from ..score.kernels import FP, OBJECTS, TP
from ..score.objectives import Objective, precision, recall
from ..score.precision_target import (
    MARGIN,
    PerClassRecallAtPrecision,
    RecallAtPrecision,
    design_effect,
)
from ..score.trials import Outcome, Setting, Trials, changed
from .model_selection import ScoredStep
from .result import TargetStatus

#: These steps fit so many parameters that they must also meet the target on held-out images.
_FLEXIBLE = ('own', 'caps')


def class_targets(plan: Plan, names: list[str], reported: np.ndarray) -> list[float]:
    """Each class's precision target, or 0 if it has none. Empty without ``each_class``.

    ``reported`` is ``Stages.reported_labels``.
    """
    if not plan.each_class:
        return []
    targets = plan.each_class if isinstance(plan.each_class, Mapping) else {}
    classes, default = Classes(len(names), names), plan.precision_target
    for name in targets:
        label = None if name == 'default' else classes.index('each_class', name)
        if label is not None and reported[label] != label:
            values.refuse('each_class', name, 'that class is dropped, or merged into another')
    return classes.table('each_class', targets, values.fraction, default)


def precision_objectives(
    trials: Trials, plan: Plan, setting: Setting
) -> tuple[RecallAtPrecision, RecallAtPrecision]:
    """The recall-at-precision objective with its confidence margin, and without it."""
    evaluated = _evaluated(trials, setting)
    pooled = plan.precision_target, design_effect(evaluated, plan.precision_target)
    if not plan.each_class:
        return RecallAtPrecision(*pooled), RecallAtPrecision(*pooled, margin=0)
    classes = _with_design_effects(
        evaluated, class_targets(plan, trials.class_names, trials.reported_labels)
    )
    with_margin, without_margin = (
        PerClassRecallAtPrecision([RecallAtPrecision(*c, margin) for c in classes], *pooled, margin)
        for margin in (MARGIN, 0)
    )
    return with_margin, without_margin


def minimum_precisions(
    trials: Trials, plan: Plan, setting: Setting
) -> dict[int, RecallAtPrecision]:
    """The minimum precisions of ``each_class`` by label, under the F1 or LRP objective."""
    if plan.has_precision_target or not plan.each_class:
        return {}
    evaluated = _evaluated(trials, changed(setting, conf_thr=None))
    classes = _with_design_effects(
        evaluated, class_targets(plan, trials.class_names, trials.reported_labels)
    )
    return {
        label: RecallAtPrecision(target, effect)
        for label, (target, effect) in enumerate(classes)
        if target
    }


def _evaluated(trials: Trials, setting: Setting) -> Outcome:
    """The evaluated detections. Duplicate images count as one, as their errors are identical."""
    evaluated = trials.outcome(setting).evaluated()
    return evaluated._replace(images=trials.copies[evaluated.images])


def _with_design_effects(evaluated: Outcome, targets: list[float]) -> list[tuple[float, float]]:
    return [
        (target, design_effect(evaluated.take(evaluated.labels == label), target))
        for label, target in enumerate(targets)
    ]


def meeting_target(objective: RecallAtPrecision, steps: list[ScoredStep]) -> list[ScoredStep]:
    """The steps that meet the target or, if none does, the one that comes closest."""
    if isinstance(objective, PerClassRecallAtPrecision):
        return steps[-1:]

    def merit(step: ScoredStep) -> float:
        tests = [step.counts]
        if step.name in _FLEXIBLE:
            tests.append(step.held_out_counts)
        return min(float(objective.merit(counts)) for counts in tests)

    plain = [step for step in steps if step.name not in _FLEXIBLE]
    return [step for step in steps if merit(step) >= 0] or [max(plain, key=merit)]


def target_statuses(
    objective: Objective,
    minimums: Mapping[int, RecallAtPrecision],
    step: ScoredStep,
    names: list[str],
) -> list[TargetStatus]:
    """The status of each precision target under this step.

    There is one for each minimum precision. Under recall-at-precision there is one for all classes
    pooled or, with ``each_class``, one for each class that has objects or detections.
    """

    def status(name: str | None, target: RecallAtPrecision, labels: slice) -> TargetStatus:
        counts, held_out = step.counts[labels].sum(0), step.held_out_counts[labels].sum(0)
        figures = (target.lower_bound(counts), precision(held_out), recall(held_out))
        return TargetStatus(name, target.target, int(counts[OBJECTS]), *map(float, figures))

    if isinstance(objective, PerClassRecallAtPrecision):
        is_used = step.counts[:, [TP, FP, OBJECTS]].any(1)
        minimums = {
            label: target for label, target in enumerate(objective.classes) if is_used[label]
        }
    elif isinstance(objective, RecallAtPrecision):
        return [status(None, objective, slice(None))]
    return [
        status(names[label], target, slice(label, label + 1)) for label, target in minimums.items()
    ]
