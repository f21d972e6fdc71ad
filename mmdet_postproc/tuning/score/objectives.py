"""The objectives of the search.

A *score* is the figure that is reported. Its *merit* is the same figure oriented so that higher is
better, which is what the search maximises.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Callable, TypeVar

import numpy as np

from . import kernels
from .coco_rules import MATCH_IOU
from .kernels import ERROR, FP, OBJECTS, TP
from .trials import Outcome, Trials

#: Maps (images,) weights to the overall merit and the (classes,) merits.
Scorer = Callable[[np.ndarray], 'tuple[float, np.ndarray]']

#: The ``averaging`` of a micro-averaged figure.
POOLED = 'all classes pooled, at IoU 0.5'
_COCO_RECALLS = np.linspace(0, 1, 101)
_Merit = TypeVar('_Merit', float, np.ndarray)


def ratio(part: np.ndarray | float, whole: np.ndarray | float) -> np.ndarray:
    """``part / whole``, or 0 where ``whole`` is 0."""
    return part / np.where(whole > 0, whole, np.inf)


def precision(counts: np.ndarray) -> np.ndarray:
    return ratio(counts[..., TP], counts[..., TP] + counts[..., FP])


def recall(counts: np.ndarray) -> np.ndarray:
    return ratio(counts[..., TP], counts[..., OBJECTS])


def f1(counts: np.ndarray, beta: float = 1.0) -> np.ndarray:
    """F1, or F-beta, in which recall counts ``beta`` times as much as precision."""
    detections = counts[..., TP] + counts[..., FP]
    return ratio((1 + beta**2) * counts[..., TP], detections + beta**2 * counts[..., OBJECTS])


def localisation_quality(ious: np.ndarray) -> np.ndarray:
    """LRP's localisation quality: 0 at ``MATCH_IOU`` or below, and 1 for a perfect box."""
    return ((ious - MATCH_IOU) / (1 - MATCH_IOU)).clip(0, 1)


def pooled(counts: np.ndarray) -> dict[str, float]:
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
    """A metric that can be evaluated under any weighting of the images."""

    title: str
    #: How the score is averaged, in words.
    averaging: str
    #: Whether it needs COCO's matching, and ranks detections across images.
    coco = False

    @property
    def reported(self) -> Objective:
        """The objective whose score is reported."""
        return self

    def to_score(self, merit: _Merit) -> _Merit:
        """Convert a merit to the reported score."""
        return merit

    def scorer(self, trials: Trials, outcome: Outcome) -> Scorer:
        raise NotImplementedError


class MeanAP(Objective):
    """COCO mAP with image weights, which no library supports.

    Cross-validation and the bootstrap need thousands of weightings. The tests compare it with
    pycocotools.
    """

    title = 'mAP'
    averaging = 'mean over classes and IoU thresholds'
    coco = True

    def __init__(self, ap50: bool = False) -> None:
        self._ap50 = ap50

    def scorer(self, trials: Trials, outcome: Outcome) -> Scorer:
        rules = trials.rules
        levels = range(1) if self._ap50 else rules.map_levels
        max_boxes = rules.max_boxes_ap50 if self._ap50 else rules.max_boxes
        outcome = outcome.take(outcome.ranks < max_boxes)
        keys = trials.order[outcome.images], -outcome.scores, outcome.labels
        ranked = outcome.take(np.lexsort(keys))
        fields = ranked.labels, ranked.hits, ranked.ignored, ranked.images

        def score(weights: np.ndarray) -> tuple[float, np.ndarray]:
            objects = trials.objects(weights)
            class_aps = kernels.average_precision(
                *fields, weights, objects, levels.start, len(levels), _COCO_RECALLS
            )
            return float(ratio(class_aps.sum(), np.count_nonzero(objects))), class_aps

        return score


class ByCounts(Objective):
    """An objective computed from per-class counts.

    By default it is the mean over the classes that have objects.
    """

    averaging = 'mean over classes, at IoU 0.5'

    @property
    def reported(self) -> ByCounts:
        return self

    def of_class(self, counts: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def marginal(self, probability: np.ndarray, quality: np.ndarray) -> np.ndarray:
        """The merit below which a class gains from keeping one more box.

        It is the box's expected contribution to the merit's numerator, over that to its
        denominator.

        Args:
            probability: That the box is a true positive.
            quality: Its expected ``localisation_quality``.
        """
        raise NotImplementedError

    def terms(self, counts: np.ndarray) -> np.ndarray:
        """Each class's contribution to the sums that ``of_sums`` takes."""
        return np.stack((self.of_class(counts), counts[..., OBJECTS] > 0), -1)

    def of_sums(self, sums: np.ndarray) -> np.ndarray:
        return ratio(sums[..., 0], sums[..., 1])

    def merit(self, counts: np.ndarray) -> np.ndarray:
        """From counts of the shape (..., classes, 4)."""
        return self.of_sums(self.terms(counts).sum(-2))

    def choose(self, alternatives: Sequence[np.ndarray]) -> list[int]:
        """For each class, the best row of its (options, 4) counts. Ties go to the first."""
        return [int(self.of_class(counts).argmax()) for counts in alternatives]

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

    def marginal(self, probability: np.ndarray, quality: np.ndarray) -> np.ndarray:
        return (1 + self.beta**2) * probability


class LRP(ByCounts):
    """Localisation-recall-precision error (Oksuz et al., 2018). The merit is 1 - LRP."""

    title = 'LRP error'

    def to_score(self, merit: _Merit) -> _Merit:
        return 1 - merit

    def of_class(self, counts: np.ndarray) -> np.ndarray:
        quality = counts[..., TP] - counts[..., ERROR] / (1 - MATCH_IOU)
        return ratio(quality, counts[..., FP] + counts[..., OBJECTS])

    def marginal(self, probability: np.ndarray, quality: np.ndarray) -> np.ndarray:
        return quality / np.maximum(1 - probability, 1e-6)
