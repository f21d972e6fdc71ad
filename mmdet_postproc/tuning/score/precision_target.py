"""The most recall at a precision that will also hold on new images."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .kernels import FP, TP
from .objectives import POOLED, ByCounts, precision, ratio, recall
from .trials import Outcome

#: The margin above the target, in standard errors. It has to cover the chance in the tuning images,
#: the chance in as many new ones, and the search's liking for settings that were lucky.
MARGIN = 2.3


class PooledRecall(ByCounts):
    """The recall of all classes together: the figure that a precision target is paid for in."""

    title = 'recall'
    averaging = POOLED

    def of_class(self, counts: np.ndarray) -> np.ndarray:
        return recall(counts)

    def terms(self, counts: np.ndarray) -> np.ndarray:
        return counts

    def of_sums(self, sums: np.ndarray) -> np.ndarray:
        return recall(sums)


class RecallAtPrecision(PooledRecall):
    """The merit is the recall or, where the assured precision is below the target, its shortfall.

    ``clustering`` is what the function of that name gives.
    """

    def __init__(self, target: float, clustering: float = 1.0, margin: float = MARGIN) -> None:
        self.target, self._spread = target, margin**2 * clustering
        self.title = f'recall at precision {target:g}'

    @property
    def reported(self) -> ByCounts:
        return PooledRecall()

    def assured(self, counts: np.ndarray) -> np.ndarray:
        """Wilson's lower bound on the precision."""
        right, wrong, spread = counts[..., TP], counts[..., FP], self._spread
        doubt = np.sqrt(spread * (ratio(right * wrong, right + wrong) + spread / 4))
        return np.maximum(ratio(right + spread / 2 - doubt, right + wrong + spread), 0)

    def of_sums(self, sums: np.ndarray) -> np.ndarray:
        assured = self.assured(sums)
        return np.where(assured >= self.target, recall(sums), assured - self.target)

    def best_offer(self, counts: np.ndarray) -> int:
        """The best row of one class's counts. If none reaches the target, the surest that keeps no
        more boxes than the first."""
        merits, boxes = self.of_sums(counts), counts[:, TP] + counts[:, FP]
        return int(np.where((merits < 0) & (boxes > boxes[0]), -1, merits).argmax())

    def choose(self, offers: Sequence[np.ndarray]) -> list[int]:
        """The classes share one allowance of false detections: find the price that spends it."""

        def at_price(price: float) -> list[int]:
            worth = (c[:, TP] - price * (c[:, TP] + c[:, FP]) for c in offers)
            return [int(each.argmax()) for each in worth]

        def total(rows: Sequence[int]) -> np.ndarray:
            return np.sum([counts[row] for counts, row in zip(offers, rows)], 0)

        def polished(rows: list[int]) -> list[int]:
            sums = total(rows)
            for label, counts in enumerate(offers):
                others = sums - counts[rows[label]]
                rows[label] = int(self.of_sums(others + counts).argmax())
                sums = others + counts[rows[label]]
            return rows

        low, high = 0.0, self.target
        for _ in range(20):
            middle = (low + high) / 2
            enough = self.assured(total(at_price(middle))) >= self.target
            low, high = (low, middle) if enough else (middle, high)
        choices = polished([0] * len(offers)), polished(at_price(high))
        return max(choices, key=lambda rows: float(self.of_sums(total(rows))))


class RecallAtPrecisionOfEach(RecallAtPrecision):
    """Each class's own threshold is held to its own target. The shared ones serve the pooled."""

    def __init__(self, classes: Sequence[RecallAtPrecision], *pooled: Any) -> None:
        super().__init__(*pooled)
        self.classes = classes
        targets = {each.target for each in classes}
        shown = f'precision {min(targets):g}' if len(targets) == 1 else 'a precision'
        self.title = f'recall at {shown} for each class'

    def choose(self, offers: Sequence[np.ndarray]) -> list[int]:
        return [own.best_offer(counts) for own, counts in zip(self.classes, offers)]


class PrecisionFloors(ByCounts):
    """Another objective, under a precision target for some classes. It changes only those."""

    def __init__(self, objective: ByCounts, floors: Mapping[int, RecallAtPrecision]) -> None:
        self._objective, self.floors = objective, floors

    def choose(self, offers: Sequence[np.ndarray]) -> list[int]:
        """A class keeps its first offer if that reaches its floor."""
        rows = [0] * len(offers)
        for label, floor in self.floors.items():
            counts = offers[label]
            reaches = floor.assured(counts) >= floor.target
            if not reaches.any():
                rows[label] = floor.best_offer(counts)
            elif not reaches[0]:
                rows[label] = int(np.where(reaches, self._objective.of_class(counts), -1).argmax())
        return rows


def clustering(judged: Outcome, target: float) -> float:
    """How many times more the precision varies than it would if no two boxes shared an image.

    It is measured on the best-scored boxes, as many as reach the target.
    """
    ranked = judged.take(np.argsort(-judged.scores, kind='stable'))
    wrong = ranked.ious == 0
    counts = np.column_stack((np.cumsum(~wrong), np.cumsum(wrong)))
    length = np.flatnonzero(precision(counts) >= target).max(initial=-1) + 1
    share = ratio(wrong[:length].sum(), length)
    surplus = np.bincount(ranked.images[:length], wrong[:length] - share)
    return max(float(ratio(surplus @ surplus, length * share * (1 - share))), 1.0)
