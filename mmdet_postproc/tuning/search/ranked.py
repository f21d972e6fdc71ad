"""Exact optimisation of ``conf_thr`` and ``max_per_class`` from sorted scores."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...core.config.traits import UNLIMITED
from ...core.stages.calibration import ScoreMap
from ..score.kernels import ERROR, FP, OBJECTS, TP
from ..score.objectives import ByCounts, localisation_quality
from ..score.trials import Outcome, Trials
from .calibrate import fitted_points

#: Shrinkage: a class's merit moves towards the mean, with a prior worth this many objects.
_PRIOR_OBJECTS = 10


class RankedDetections:
    """The unthresholded detections of some images, from which thresholds and caps are chosen."""

    def __init__(
        self, trials: Trials, objective: ByCounts, ranked: Outcome, weights: np.ndarray
    ) -> None:
        """``ranked`` is sorted by class and then by falling score. ``weights`` are 0 or 1."""
        self.objective, self.objects = objective, trials.objects(weights)
        self._all = ranked = ranked.evaluated(weights)
        bounds = np.searchsorted(ranked.labels, np.arange(1, trials.classes))
        fields = (np.split(field, bounds) for field in (ranked.scores, ranked.ious, ranked.ranks))
        self._classes = list(zip(*fields, self.objects))

        is_training = weights[trials.object_images] > 0
        image_and_class = trials.object_images[is_training].astype(np.int64) * trials.classes
        image_and_class, counts = np.unique(
            image_and_class + trials.object_labels[is_training], return_counts=True
        )
        self._max_objects = np.zeros(trials.classes, np.int64)
        np.maximum.at(self._max_objects, image_and_class % trials.classes, counts)

    def best_single(self, current: float) -> float:
        """The best threshold for all classes."""
        terms = [
            self.objective.terms(_cumulative_counts(ious, n)) for _, ious, _, n in self._classes
        ]
        scores = np.concatenate([scores for scores, *_ in self._classes])
        order = np.argsort(-scores, kind='stable')
        added = np.concatenate([np.diff(class_terms, axis=0) for class_terms in terms])[order]
        sums = np.concatenate(([sum(class_terms[0] for class_terms in terms)], added)).cumsum(0)
        scores = scores[order]
        lengths = np.r_[np.count_nonzero(scores >= np.float32(current)), _separable(scores)]
        best = self.objective.of_sums(sums[lengths]).argmax()
        return _threshold(scores, lengths[best]) if best else current

    def break_even(self, single: float) -> list[float]:
        """For each class, the score above which a box is expected to improve that class's merit.

        For F1, that is where the probability of a true positive is half the class's F1 (Lipton et
        al., 2014). The probability is fitted on all classes together. So a class needs data only
        for its merit at the ``single`` threshold, which is shrunk towards the mean.
        """
        scores, ious = self._all.scores, self._all.ious
        if len(scores) == 0:
            return [single] * len(self._classes)
        counts = np.array(
            [
                _cumulative_counts(class_ious[class_scores >= np.float32(single)], objects)[-1]
                for class_scores, class_ious, _, objects in self._classes
            ]
        )
        total = self.objects * self.objective.of_class(counts)
        total += _PRIOR_OBJECTS * self.objective.merit(counts)
        merits = total / (self.objects + _PRIOR_OBJECTS)

        maps = [
            ScoreMap(fitted_points(scores, targets))
            for targets in (ious > 0, localisation_quality(ious))
        ]
        thresholds = np.unique(np.r_[np.linspace(0, 1, 201), maps[0].old, maps[1].old])
        marginal = self.objective.marginal(*(score_map(thresholds) for score_map in maps))
        return [float(f'{value:.3g}') for value in np.interp(merits, marginal, thresholds)]

    def best_per_class(
        self, current: Sequence[float], caps: Sequence[int], tunable: np.ndarray
    ) -> list[float]:
        """The best threshold for each ``tunable`` class, under these caps."""
        alternatives, cuts = [], []
        for label, (scores, ious, ranks, objects) in enumerate(self._classes):
            scores, ious = scores[ranks < caps[label]], ious[ranks < caps[label]]
            lengths = np.array([np.count_nonzero(scores >= np.float32(current[label]))])
            if tunable[label]:
                lengths = np.r_[lengths, _separable(scores)]
            alternatives.append(_cumulative_counts(ious, objects)[lengths])
            cuts.append((scores, lengths))
        return [
            _threshold(scores, lengths[row]) if row else threshold
            for threshold, (scores, lengths), row in zip(
                current, cuts, self.objective.choose(alternatives)
            )
        ]

    def best_caps(self, thresholds: Sequence[float], tunable: np.ndarray) -> list[int]:
        """The best cap for each ``tunable`` class, at least its maximum object count per image."""
        alternatives, caps = [], []
        for label, (scores, ious, ranks, objects) in enumerate(self._classes):
            passing = scores >= np.float32(thresholds[label])
            order = np.argsort(ranks[passing], kind='stable')
            ious, ranks = ious[passing][order], ranks[passing][order]
            highest = ranks[-1] if tunable[label] and len(ranks) else -1
            values = np.r_[UNLIMITED, np.arange(highest, self._max_objects[label] - 1, -1)]
            alternatives.append(_cumulative_counts(ious, objects)[np.searchsorted(ranks, values)])
            caps.append(values)
        return [int(values[row]) for values, row in zip(caps, self.objective.choose(alternatives))]


def _cumulative_counts(ious: np.ndarray, objects: float) -> np.ndarray:
    """Cumulative counts of the first 0, 1, 2, ... of these detections."""
    counts, hit = np.zeros((len(ious) + 1, 4)), ious > 0
    counts[1:, TP], counts[1:, FP], counts[1:, ERROR] = hit, ~hit, (1 - ious) * hit
    counts[0, OBJECTS] = objects
    return counts.cumsum(0)


def _separable(scores: np.ndarray) -> np.ndarray:
    """The prefix lengths of these descending scores that a threshold from 0 to 1 can keep."""
    above, below = np.minimum(np.r_[1.0, scores], 1), np.r_[scores, -np.inf]
    return np.flatnonzero((above > below) & (above >= 0))


def _threshold(scores: np.ndarray, length: int) -> float:
    """A short decimal midway between the last score to keep and the first to drop."""
    above = min(float(scores[length - 1]), 1.0) if length else 1.0
    below = float(scores[length]) if length < len(scores) else 0.0
    middle = max((above + below) / 2, 0.0)
    short = (round(middle, digits) for digits in range(3, 12))
    return next((value for value in short if below < float(np.float32(value)) <= above), above)
