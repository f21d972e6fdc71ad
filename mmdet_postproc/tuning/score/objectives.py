"""What the search maximises. Inside it a higher *merit* is always better."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import numpy as np

from . import kernels
from .coco_rules import MATCH_IOU
from .kernels import ERROR, FP, OBJECTS, TP
from .trials import Outcome, Trials

#: From how often each image counts to the merit, and each class's own.
Scorer = Callable[[np.ndarray], 'tuple[float, np.ndarray]']

#: The ``averaging`` of a figure that counts all boxes alike.
POOLED = 'all classes pooled, at IoU 0.5'
_COCO_RECALLS = np.linspace(0, 1, 101)


def ratio(part: Any, whole: Any) -> np.ndarray:
    """0 where ``whole`` is 0."""
    return part / np.where(whole > 0, whole, np.inf)


def precision(counts: np.ndarray) -> np.ndarray:
    return ratio(counts[..., TP], counts[..., TP] + counts[..., FP])


def recall(counts: np.ndarray) -> np.ndarray:
    return ratio(counts[..., TP], counts[..., OBJECTS])


def f1(counts: np.ndarray, beta: float = 1.0) -> np.ndarray:
    """Or F-beta, in which recall counts ``beta`` times as much as precision."""
    detections = counts[..., TP] + counts[..., FP]
    return ratio((1 + beta**2) * counts[..., TP], detections + beta**2 * counts[..., OBJECTS])


def tightness(ious: np.ndarray) -> np.ndarray:
    """What LRP gives a box: from 0 at ``MATCH_IOU`` or below, to 1 for a perfect one."""
    return ((ious - MATCH_IOU) / (1 - MATCH_IOU)).clip(0, 1)


def pooled(counts: np.ndarray) -> dict[str, Any]:
    """The figures of all classes together, from (classes, 4) counts."""
    total = counts.sum(0)
    return dict(
        tp=int(total[TP]),
        fp=int(total[FP]),
        fn=int(total[OBJECTS] - total[TP]),
        precision=float(precision(total)),
        recall=float(recall(total)),
        pooled_f1=float(f1(total)),
    )


class Objective:
    title: str
    #: How the score is averaged, in words.
    averaging: str
    #: Whether it needs COCO's matching, and ranks detections across images.
    coco = False

    @property
    def reported(self) -> Any:
        """The objective whose score users get to see."""
        return self

    def shown(self, merit: Any) -> Any:
        """The figure that users know."""
        return merit

    def scorer(self, trials: Trials, outcome: Outcome) -> Scorer:
        raise NotImplementedError


class MeanAP(Objective):
    """COCO's mAP under any weights of the images, which no library offers.

    Folds and the bootstrap need thousands of those. The tests hold it to pycocotools.
    """

    title = 'mAP'
    averaging = 'mean over classes and IoU thresholds'
    coco = True

    def __init__(self, ap50: bool = False) -> None:
        self._ap50 = ap50

    def scorer(self, trials: Trials, outcome: Outcome) -> Scorer:
        rules = trials.rules
        levels = range(1) if self._ap50 else rules.map_levels
        most = rules.max_boxes_ap50 if self._ap50 else rules.max_boxes
        outcome = outcome.take(outcome.ranks < most)
        keys = trials.order[outcome.images], -outcome.scores, outcome.labels
        ranked = outcome.take(np.lexsort(keys))
        fields = ranked.labels, ranked.hits, ranked.ignored, ranked.images

        def score(weights: np.ndarray) -> tuple[float, np.ndarray]:
            objects = trials.objects(weights)
            each = kernels.average_precision(
                *fields, weights, objects, levels.start, len(levels), _COCO_RECALLS
            )
            return float(ratio(each.sum(), np.count_nonzero(objects))), each

        return score


class ByCounts(Objective):
    """A function of sums over the classes. By default, the mean over those that have objects."""

    averaging = 'mean over classes, at IoU 0.5'

    def of_class(self, counts: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def marginal(self, right: np.ndarray, earned: np.ndarray) -> np.ndarray:
        """What one more box adds to the numerator of a class's merit, over what it adds to the
        denominator. It raises any merit below that.

        ``right`` is its chance of being right, and ``earned`` the mean of ``tightness``.
        """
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
    """F1, or F-beta for another ``beta``."""

    def __init__(self, beta: float = 1.0) -> None:
        self.beta, self.title = beta, f'F{beta:g}'

    def of_class(self, counts: np.ndarray) -> np.ndarray:
        return f1(counts, self.beta)

    def marginal(self, right: np.ndarray, earned: np.ndarray) -> np.ndarray:
        return (1 + self.beta**2) * right


class LRP(ByCounts):
    """Localisation-recall-precision error (Oksuz et al., 2018). The merit is 1 - LRP."""

    title = 'LRP error'

    def shown(self, merit: Any) -> Any:
        return 1 - merit

    def of_class(self, counts: np.ndarray) -> np.ndarray:
        earned = counts[..., TP] - counts[..., ERROR] / (1 - MATCH_IOU)
        return ratio(earned, counts[..., FP] + counts[..., OBJECTS])

    def marginal(self, right: np.ndarray, earned: np.ndarray) -> np.ndarray:
        return earned / np.maximum(1 - right, 1e-6)
