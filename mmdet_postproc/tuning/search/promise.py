"""A precision target: the objective for it, the steps that may promise it, and what they keep."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from ...core.options import Classes, values
from ..plan import Plan
from ..score.kernels import FP, OBJECTS, TP
from ..score.objectives import precision, recall
from ..score.precision_target import (
    MARGIN,
    RecallAtPrecision,
    RecallAtPrecisionOfEach,
    clustering,
)
from ..score.trials import Setting, Trials
from .contest import Entry
from .result import Promise

#: These fit so many numbers that their precision on the tuning images promises nothing.
_FLEXIBLE = ('own', 'caps')


def class_targets(plan: Plan, names: list[str]) -> list[float]:
    if not plan.each_class:
        return []
    given = plan.each_class if isinstance(plan.each_class, Mapping) else {}
    return Classes(len(names), names).table('each_class', given, values.fraction, plan.precision)


def precision_objectives(
    trials: Trials, plan: Plan, setting: Setting
) -> tuple[RecallAtPrecision, RecallAtPrecision]:
    """With the margin that makes the target a promise, and without one."""
    judged = trials.outcome(setting).judged()
    pooled = plan.precision, clustering(judged, plan.precision)
    if not plan.each_class:
        return RecallAtPrecision(*pooled), RecallAtPrecision(*pooled, margin=0)
    classes = [
        (target, clustering(judged.take(judged.labels == label), target))
        for label, target in enumerate(class_targets(plan, trials.class_names))
    ]
    safe, bare = (
        RecallAtPrecisionOfEach([RecallAtPrecision(*c, margin) for c in classes], *pooled, margin)
        for margin in (MARGIN, 0)
    )
    return safe, bare


def trustworthy(objective: RecallAtPrecision, entries: list[Entry]) -> list[Entry]:
    """Those that can promise the target or, if there is none, the one that comes nearest."""
    if isinstance(objective, RecallAtPrecisionOfEach):
        return entries[-1:]

    def merit(entry: Entry) -> float:
        tests = [entry.counts, *[entry.held_out_counts] * (entry.name in _FLEXIBLE)]
        return min(float(objective.merit(counts)) for counts in tests)

    plain = [entry for entry in entries if entry.name not in _FLEXIBLE]
    return [entry for entry in entries if merit(entry) >= 0] or [max(plain, key=merit)]


def promises(objective: RecallAtPrecision, entry: Entry, names: list[str]) -> Iterator[Promise]:
    """One for all classes together, or one for each that has objects or detections."""

    def promise(
        name: str | None, own: RecallAtPrecision, counts: np.ndarray, held_out: np.ndarray
    ) -> Promise:
        figures = (own.assured(counts), precision(held_out), recall(held_out))
        return Promise(name, own.target, int(counts[OBJECTS]), *map(float, figures))

    if isinstance(objective, RecallAtPrecisionOfEach):
        rows = zip(names, objective.classes, entry.counts, entry.held_out_counts)
        yield from (promise(*row) for row in rows if row[2][[TP, FP, OBJECTS]].any())
    else:
        yield promise(None, objective, entry.counts.sum(0), entry.held_out_counts.sum(0))
