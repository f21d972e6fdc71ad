"""What the search maximises. Inside it a higher *merit* is always better."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import numpy as np

from ..plan import Plan
from . import kernels
from .kernels import ERROR, FP, OBJECTS, TP
from .trials import COCO_IOUS, MATCH_IOU, Outcome, Trials

#: From how often each image counts to the merit, and each class's own.
Scorer = Callable[[np.ndarray], 'tuple[float, np.ndarray]']

_COCO_RECALLS = np.linspace(0, 1, 101)
_COCO_MAX_DETECTIONS = 100


def ratio(part: Any, whole: Any) -> np.ndarray:
    """0 where ``whole`` is 0."""
    return part / np.where(whole > 0, whole, np.inf)


def precision(counts: np.ndarray) -> np.ndarray:
    return ratio(counts[..., TP], counts[..., TP] + counts[..., FP])


def recall(counts: np.ndarray) -> np.ndarray:
    return ratio(counts[..., TP], counts[..., OBJECTS])


def f1(counts: np.ndarray) -> np.ndarray:
    return ratio(2 * counts[..., TP], counts[..., TP] + counts[..., FP] + counts[..., OBJECTS])


class Objective:
    title: str
    #: Whether it needs COCO's matching. Such a score ranks detections across images, so the
    #: detections of different settings cannot be pooled.
    coco = False

    def shown(self, merit: Any) -> Any:
        """The figure that users know."""
        return merit

    def scorer(self, trials: Trials, outcome: Outcome) -> Scorer:
        raise NotImplementedError


class MeanAP(Objective):
    """COCO's mAP under any weights of the images, which no library offers.

    Folds and the bootstrap need thousands of those. The figures that are handed back for whole
    splits come from ``library_map``.
    """

    title = 'mAP'
    coco = True

    def scorer(self, trials: Trials, outcome: Outcome) -> Scorer:
        outcome = outcome.take(outcome.ranks < _COCO_MAX_DETECTIONS)
        keys = trials.order[outcome.images], -outcome.scores, outcome.labels
        ranked = outcome.take(np.lexsort(keys))
        fields = ranked.labels, ranked.hits, ranked.ignored, ranked.images

        def score(weights: np.ndarray) -> tuple[float, np.ndarray]:
            objects = trials.objects(weights)
            each = kernels.average_precision(
                *fields, weights, objects, len(COCO_IOUS), _COCO_RECALLS
            )
            return float(ratio(each.sum(), np.count_nonzero(objects))), each

        return score


class ByCounts(Objective):
    """A function of sums over the classes. By default, the mean over those that have objects."""

    def of_class(self, counts: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def terms(self, counts: np.ndarray) -> np.ndarray:
        """What a class adds to the sums."""
        return np.stack((self.of_class(counts), counts[..., OBJECTS] > 0), -1)

    def of_sums(self, sums: np.ndarray) -> np.ndarray:
        return ratio(sums[..., 0], sums[..., 1])

    def merit(self, counts: np.ndarray) -> np.ndarray:
        """From counts of the shape (..., classes, 4)."""
        return self.of_sums(self.terms(counts).sum(-2))

    def choose(self, offers: Sequence[np.ndarray]) -> list[int]:
        """The best row of each class's counts. The first row wins a tie."""
        return [int(self.of_class(counts).argmax()) for counts in offers]

    def scorer(self, trials: Trials, outcome: Outcome) -> Scorer:
        def score(weights: np.ndarray) -> tuple[float, np.ndarray]:
            counts = trials.counts(outcome, weights)
            return float(self.merit(counts)), self.of_class(counts)

        return score


class F1(ByCounts):
    title = 'F1'

    def of_class(self, counts: np.ndarray) -> np.ndarray:
        return f1(counts)


class LRP(ByCounts):
    """Localisation-recall-precision error (Oksuz et al., 2018). The merit is 1 - LRP."""

    title = 'LRP error'

    def shown(self, merit: Any) -> Any:
        return 1 - merit

    def of_class(self, counts: np.ndarray) -> np.ndarray:
        earned = counts[..., TP] - counts[..., ERROR] / (1 - MATCH_IOU)
        return ratio(earned, counts[..., FP] + counts[..., OBJECTS])


class RecallAtPrecision(ByCounts):
    """The recall of all classes together, or, below the target, the precision's shortfall."""

    def __init__(self, target: float) -> None:
        self.target, self.title = target, f'recall at precision {target:g}'

    def of_class(self, counts: np.ndarray) -> np.ndarray:
        return recall(counts)

    def terms(self, counts: np.ndarray) -> np.ndarray:
        return counts

    def of_sums(self, sums: np.ndarray) -> np.ndarray:
        reached = precision(sums)
        return np.where(reached >= self.target, recall(sums), reached - self.target)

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
            enough = precision(total(at_price(middle))) >= self.target
            low, high = (low, middle) if enough else (middle, high)
        choices = polished([0] * len(offers)), polished(at_price(high))
        return max(choices, key=lambda rows: float(self.of_sums(total(rows))))


def objective_of(plan: Plan) -> Objective:
    if plan.objective == 'recall-at-precision':
        return RecallAtPrecision(plan.precision)
    return {'f1': F1, 'lrp': LRP, 'map': MeanAP}[plan.objective]()
