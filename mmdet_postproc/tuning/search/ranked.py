"""``conf_thr`` and ``max_per_class``, read from the sorted scores."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...core.config.traits import UNLIMITED
from ...core.stages.calibration import ScoreMap
from ..score.kernels import ERROR, FP, OBJECTS, TP
from ..score.objectives import ByCounts, tightness
from ..score.trials import Outcome, Trials
from .calibrate import fitted_points

#: A class's score is blended with the mean score, which counts as this many objects.
_BORROWED_OBJECTS = 10


class RankedDetections:
    """The detections of some images under no ``conf_thr``, and the ways to cut them."""

    def __init__(
        self, trials: Trials, objective: ByCounts, ranked: Outcome, weights: np.ndarray
    ) -> None:
        """``ranked`` is sorted by class and then by falling score. ``weights`` are 0 or 1."""
        self.objective, self.objects = objective, trials.objects(weights)
        self._all = ranked = ranked.judged(weights)
        bounds = np.searchsorted(ranked.labels, np.arange(1, trials.classes))
        fields = (np.split(field, bounds) for field in (ranked.scores, ranked.ious, ranked.ranks))
        self._classes = list(zip(*fields, self.objects))

        seen = weights[trials.object_images] > 0
        places = trials.object_images[seen].astype(np.int64) * trials.classes
        places, counts = np.unique(places + trials.object_labels[seen], return_counts=True)
        self._most_in_an_image = np.zeros(trials.classes, np.int64)
        np.maximum.at(self._most_in_an_image, places % trials.classes, counts)

    def best_single(self, current: float) -> float:
        """The best threshold for all classes."""
        terms = [self.objective.terms(_running(ious, n)) for _, ious, _, n in self._classes]
        scores = np.concatenate([scores for scores, *_ in self._classes])
        order = np.argsort(-scores, kind='stable')
        added = np.concatenate([np.diff(each, axis=0) for each in terms])[order]
        sums = np.concatenate(([sum(each[0] for each in terms)], added)).cumsum(0)
        scores = scores[order]
        lengths = np.r_[np.count_nonzero(scores >= np.float32(current)), _separable(scores)]
        best = self.objective.of_sums(sums[lengths]).argmax()
        return _threshold(scores, lengths[best]) if best else current

    def break_even(self, single: float) -> list[float]:
        """For each class, the score from which a box is expected to raise that class's merit.

        For F1 that is where the chance of being right is half the class's F1 (Lipton et al., 2014).
        The chance is learnt from all classes together, so a class needs data only for its merit
        at the ``single`` threshold, and borrows even that from the others.
        """
        scores, ious = self._all.scores, self._all.ious
        if len(scores) == 0:
            return [single] * len(self._classes)
        counts = np.array(
            [
                _running(own_ious[own >= np.float32(single)], objects)[-1]
                for own, own_ious, _, objects in self._classes
            ]
        )
        total = self.objects * self.objective.of_class(counts)
        total += _BORROWED_OBJECTS * self.objective.merit(counts)
        merits = total / (self.objects + _BORROWED_OBJECTS)

        maps = [ScoreMap(fitted_points(scores, share)) for share in (ious > 0, tightness(ious))]
        tried = np.unique(np.r_[np.linspace(0, 1, 201), maps[0].old, maps[1].old])
        marginal = self.objective.marginal(*(each(tried) for each in maps))
        return [float(f'{value:.3g}') for value in np.interp(merits, marginal, tried)]

    def best_per_class(
        self, current: Sequence[float], caps: Sequence[int], free: np.ndarray
    ) -> list[float]:
        """The best threshold for each ``free`` class, under these caps."""
        offers, cuts = [], []
        for label, (scores, ious, ranks, objects) in enumerate(self._classes):
            scores, ious = scores[ranks < caps[label]], ious[ranks < caps[label]]
            lengths = np.array([np.count_nonzero(scores >= np.float32(current[label]))])
            if free[label]:
                lengths = np.r_[lengths, _separable(scores)]
            offers.append(_running(ious, objects)[lengths])
            cuts.append((scores, lengths))
        return [
            _threshold(scores, lengths[row]) if row else own
            for own, (scores, lengths), row in zip(current, cuts, self.objective.choose(offers))
        ]

    def best_caps(self, thresholds: Sequence[float], free: np.ndarray) -> list[int]:
        """The best cap for each ``free`` class. None is below the most objects seen in an image."""
        offers, caps = [], []
        for label, (scores, ious, ranks, objects) in enumerate(self._classes):
            passing = scores >= np.float32(thresholds[label])
            order = np.argsort(ranks[passing], kind='stable')
            ious, ranks = ious[passing][order], ranks[passing][order]
            highest = ranks[-1] if free[label] and len(ranks) else -1
            tried = np.r_[UNLIMITED, np.arange(highest, self._most_in_an_image[label] - 1, -1)]
            offers.append(_running(ious, objects)[np.searchsorted(ranks, tried)])
            caps.append(tried)
        return [int(tried[row]) for tried, row in zip(caps, self.objective.choose(offers))]


def _running(ious: np.ndarray, objects: float) -> np.ndarray:
    """The counts of the first 0, 1, 2, ... of these detections."""
    counts, hit = np.zeros((len(ious) + 1, 4)), ious > 0
    counts[1:, TP], counts[1:, FP], counts[1:, ERROR] = hit, ~hit, (1 - ious) * hit
    counts[0, OBJECTS] = objects
    return counts.cumsum(0)


def _separable(scores: np.ndarray) -> np.ndarray:
    """How many of these falling scores a threshold from 0 to 1 can keep."""
    above, below = np.minimum(np.r_[1.0, scores], 1), np.r_[scores, -np.inf]
    return np.flatnonzero((above > below) & (above >= 0))


def _threshold(scores: np.ndarray, length: int) -> float:
    """A short decimal midway between the last score to keep and the first to drop."""
    above = min(float(scores[length - 1]), 1.0) if length else 1.0
    below = float(scores[length]) if length < len(scores) else 0.0
    middle = max((above + below) / 2, 0.0)
    short = (round(middle, digits) for digits in range(3, 12))
    return next((value for value in short if below < float(np.float32(value)) <= above), above)
