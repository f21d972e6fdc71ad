"""Maximum recall subject to a lower confidence bound on the precision."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from .kernels import FP, TP
from .objectives import POOLED, ByCounts, precision, ratio, recall
from .trials import Outcome

#: The margin above the target, in standard errors. It covers the sampling error of the tuning
#: images, that of as many new images, and the selection bias of the search.
MARGIN = 2.3


class PooledRecall(ByCounts):
    """The recall of all classes pooled."""

    title = 'recall'
    averaging = POOLED

    def of_class(self, counts: np.ndarray) -> np.ndarray:
        return recall(counts)

    def terms(self, counts: np.ndarray) -> np.ndarray:
        return counts

    def of_sums(self, sums: np.ndarray) -> np.ndarray:
        return recall(sums)


class RecallAtPrecision(PooledRecall):
    """Recall, subject to a precision target.

    The merit is the recall if the precision's lower bound reaches the target. Otherwise it is the
    negative shortfall.

    Args:
        target: The precision to reach.
        design_effect: The variance inflation, from the function of that name.
        margin: The distance to the lower bound, in standard errors.
    """

    def __init__(self, target: float, design_effect: float = 1.0, margin: float = MARGIN) -> None:
        self.target, self._spread = target, margin**2 * design_effect
        self.title = f'recall at precision {target:g}'

    @property
    def reported(self) -> ByCounts:
        return PooledRecall()

    def lower_bound(self, counts: np.ndarray) -> np.ndarray:
        """Wilson's lower bound on the precision."""
        tp, fp, spread = counts[..., TP], counts[..., FP], self._spread
        half_width = np.sqrt(spread * (ratio(tp * fp, tp + fp) + spread / 4))
        return np.maximum(ratio(tp + spread / 2 - half_width, tp + fp + spread), 0)

    def of_sums(self, sums: np.ndarray) -> np.ndarray:
        lower_bound = self.lower_bound(sums)
        return np.where(lower_bound >= self.target, recall(sums), lower_bound - self.target)

    def best_row(self, counts: np.ndarray) -> int:
        """The best row of one class's counts.

        If none reaches the target, it is the row with the highest lower bound among those that keep
        no more boxes than the first.
        """
        merits, boxes = self.of_sums(counts), counts[:, TP] + counts[:, FP]
        return int(np.where((merits < 0) & (boxes > boxes[0]), -1, merits).argmax())

    def choose(self, alternatives: Sequence[np.ndarray]) -> list[int]:
        """All classes share one precision constraint: bisect its Lagrange multiplier."""

        def maximisers(multiplier: float) -> list[int]:
            lagrangians = (c[:, TP] - multiplier * (c[:, TP] + c[:, FP]) for c in alternatives)
            return [int(values.argmax()) for values in lagrangians]

        def total(rows: Sequence[int]) -> np.ndarray:
            return np.sum([counts[row] for counts, row in zip(alternatives, rows)], 0)

        def locally_optimal(rows: list[int]) -> list[int]:
            sums = total(rows)
            for label, counts in enumerate(alternatives):
                others = sums - counts[rows[label]]
                rows[label] = int(self.of_sums(others + counts).argmax())
                sums = others + counts[rows[label]]
            return rows

        low, high = 0.0, self.target
        for _ in range(20):
            middle = (low + high) / 2
            enough = self.lower_bound(total(maximisers(middle))) >= self.target
            low, high = (low, middle) if enough else (middle, high)
        choices = locally_optimal([0] * len(alternatives)), locally_optimal(maximisers(high))
        return max(choices, key=lambda rows: float(self.of_sums(total(rows))))


class PerClassRecallAtPrecision(RecallAtPrecision):
    """Per-class thresholds must meet per-class targets; a single threshold, the pooled one."""

    def __init__(
        self,
        classes: Sequence[RecallAtPrecision],
        target: float,
        design_effect: float,
        margin: float,
    ) -> None:
        super().__init__(target, design_effect, margin)
        self.classes = classes
        targets = {objective.target for objective in classes}
        goal = f'precision {min(targets):g}' if len(targets) == 1 else 'a precision'
        self.title = f'recall at {goal} for each class'

    def choose(self, alternatives: Sequence[np.ndarray]) -> list[int]:
        return [objective.best_row(counts) for objective, counts in zip(self.classes, alternatives)]


class MinimumPrecisions(ByCounts):
    """Another objective with a minimum precision for some classes. It changes only those."""

    def __init__(self, objective: ByCounts, minimums: Mapping[int, RecallAtPrecision]) -> None:
        self._objective, self.minimums = objective, minimums

    def choose(self, alternatives: Sequence[np.ndarray]) -> list[int]:
        """A class keeps its first row if that reaches its minimum precision."""
        rows = [0] * len(alternatives)
        for label, minimum in self.minimums.items():
            counts = alternatives[label]
            reaches = minimum.lower_bound(counts) >= minimum.target
            if not reaches.any():
                rows[label] = minimum.best_row(counts)
            elif not reaches[0]:
                rows[label] = int(np.where(reaches, self._objective.of_class(counts), -1).argmax())
        return rows


def design_effect(evaluated: Outcome, target: float) -> float:
    """The factor by which correlated errors within images inflate the variance of the precision.

    It is measured on the longest prefix of the highest-scoring boxes that reaches the target.
    """
    ranked = evaluated.take(np.argsort(-evaluated.scores, kind='stable'))
    is_fp = ranked.ious == 0
    counts = np.column_stack((np.cumsum(~is_fp), np.cumsum(is_fp)))
    length = np.flatnonzero(precision(counts) >= target).max(initial=-1) + 1
    fp_rate = ratio(is_fp[:length].sum(), length)
    residuals = np.bincount(ranked.images[:length], is_fp[:length] - fp_rate)
    return max(float(ratio(residuals @ residuals, length * fp_rate * (1 - fp_rate))), 1.0)
