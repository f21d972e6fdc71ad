"""A precision target: the objective for it, the steps that may promise it, and what they keep."""

from __future__ import annotations

from collections.abc import Mapping

from ...core.config import values
from ...core.config.per_class import Classes
from ..plan import Plan
from ..score.kernels import FP, OBJECTS, TP
from ..score.objectives import Objective, precision, recall
from ..score.precision_target import (
    MARGIN,
    RecallAtPrecision,
    RecallAtPrecisionOfEach,
    clustering,
)
from ..score.trials import Outcome, Setting, Trials, changed
from .contest import Entry
from .result import Promise

#: These fit so many numbers that their precision on the tuning images promises nothing.
_FLEXIBLE = ('own', 'caps')


def class_targets(plan: Plan, names: list[str]) -> list[float]:
    """Each class's precision target, which is 0 where it has none; or no list at all."""
    if not plan.each_class:
        return []
    given = plan.each_class if isinstance(plan.each_class, Mapping) else {}
    default = plan.precision if plan.has_precision_target else 0.0
    return Classes(len(names), names).table('each_class', given, values.fraction, default)


def precision_objectives(
    trials: Trials, plan: Plan, setting: Setting
) -> tuple[RecallAtPrecision, RecallAtPrecision]:
    """With the margin that makes the target a promise, and without one."""
    judged = _judged(trials, setting)
    pooled = plan.precision, clustering(judged, plan.precision)
    if not plan.each_class:
        return RecallAtPrecision(*pooled), RecallAtPrecision(*pooled, margin=0)
    classes = _with_clustering(judged, class_targets(plan, trials.class_names))
    safe, bare = (
        RecallAtPrecisionOfEach([RecallAtPrecision(*c, margin) for c in classes], *pooled, margin)
        for margin in (MARGIN, 0)
    )
    return safe, bare


def precision_floors(trials: Trials, plan: Plan, setting: Setting) -> dict[int, RecallAtPrecision]:
    """The targets of ``each_class`` by label, under an objective that has none of its own."""
    if plan.has_precision_target or not plan.each_class:
        return {}
    judged = _judged(trials, changed(setting, conf_thr=None))
    classes = _with_clustering(judged, class_targets(plan, trials.class_names))
    return {label: RecallAtPrecision(*own) for label, own in enumerate(classes) if own[0]}


def _judged(trials: Trials, setting: Setting) -> Outcome:
    """The boxes in copies of an image are right or wrong together, as if they shared one."""
    judged = trials.outcome(setting).judged()
    return judged._replace(images=trials.copies[judged.images])


def _with_clustering(judged: Outcome, targets: list[float]) -> list[tuple[float, float]]:
    return [
        (target, clustering(judged.take(judged.labels == label), target))
        for label, target in enumerate(targets)
    ]


def trustworthy(objective: RecallAtPrecision, entries: list[Entry]) -> list[Entry]:
    """Those that can promise the target or, if there is none, the one that comes nearest."""
    if isinstance(objective, RecallAtPrecisionOfEach):
        return entries[-1:]

    def merit(entry: Entry) -> float:
        tests = [entry.counts, *[entry.held_out_counts] * (entry.name in _FLEXIBLE)]
        return min(float(objective.merit(counts)) for counts in tests)

    plain = [entry for entry in entries if entry.name not in _FLEXIBLE]
    return [entry for entry in entries if merit(entry) >= 0] or [max(plain, key=merit)]


def promises(
    objective: Objective, floors: Mapping[int, RecallAtPrecision], entry: Entry, names: list[str]
) -> list[Promise]:
    """One for each floor. For a precision target, one for all classes together, or one for each
    that has objects or detections."""

    def promise(name: str | None, own: RecallAtPrecision, labels: slice) -> Promise:
        counts, held_out = entry.counts[labels].sum(0), entry.held_out_counts[labels].sum(0)
        figures = (own.assured(counts), precision(held_out), recall(held_out))
        return Promise(name, own.target, int(counts[OBJECTS]), *map(float, figures))

    if isinstance(objective, RecallAtPrecisionOfEach):
        is_used = entry.counts[:, [TP, FP, OBJECTS]].any(1)
        floors = {label: own for label, own in enumerate(objective.classes) if is_used[label]}
    elif isinstance(objective, RecallAtPrecision):
        return [promise(None, objective, slice(None))]
    return [promise(names[label], own, slice(label, label + 1)) for label, own in floors.items()]
