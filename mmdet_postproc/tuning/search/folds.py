"""Scores on images that had no say in the setting."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Iterator
from typing import List

import numpy as np

from ...errors import InputError
from ..score.objectives import Scorer
from ..score.trials import Outcome, Setting, Trials

RESAMPLES = 500
#: The 97.5% quantile of Student's t for 1, 2, ... degrees of freedom.
_T_QUANTILES = (12.71, 4.3, 3.18, 2.78, 2.57)
#: A step's setting as chosen without each fold, and last as chosen on all images.
Fits = List[Setting]


def require_enough(images_with_objects: int, folds: int) -> None:
    if images_with_objects == 0:
        raise InputError('the ground truth has no objects: it is empty, or all of it is crowds')
    if images_with_objects < folds:
        raise InputError(
            f'{folds} folds need as many images with objects, and the split has '
            f'{images_with_objects}' + ': lower --folds' * (images_with_objects > 1)
        )


def distinct(fits: Fits) -> Iterator[tuple[Setting, list[int]]]:
    """Each setting once, with the fits that have it."""
    for index, setting in enumerate(fits):
        users = [fit for fit, other in enumerate(fits) if other == setting]
        if users[0] == index:
            yield setting, users


class Folds:
    """The images, dealt into folds. A search makes a *fit* without each, and a last one on all.

    Copies of an image share a fold, and are resampled together.
    """

    def __init__(self, trials: Trials, count: int, seed: int) -> None:
        self._trials, self._seed = trials, seed
        require_enough(len(np.unique(trials.object_images)), count)
        #: A results file may have so few distinct images that its copies must count as different.
        self.splits_copies = len(np.unique(trials.copies[trials.object_images])) < count
        copies = np.arange(trials.images) if self.splits_copies else trials.copies
        firsts, self.distinct_image = np.unique(copies, return_inverse=True)
        objects = np.bincount(self.distinct_image[trials.object_images], minlength=len(firsts))
        # Images with objects are dealt first, so that every fold gets some.
        dealt = np.lexsort((np.random.default_rng(seed).random(len(firsts)), objects == 0))
        self.of_image = (np.argsort(dealt) % count)[self.distinct_image]
        #: For each fit, 1 for the images that it may see and 0 for the others.
        self.training = [(self.of_image != fold).astype(np.float64) for fold in range(count + 1)]

    def part(self, share: float) -> tuple[Trials, Folds]:
        """A random share of the images, each still in its fold."""
        is_kept = np.random.default_rng([self._seed, 2]).random(self._trials.images) < share
        part = copy.copy(self)
        part._trials, part.of_image = self._trials.part(is_kept), self.of_image[is_kept]
        part.distinct_image = self.distinct_image[is_kept]
        part.training = [seen[is_kept] for seen in self.training]
        return part._trials, part

    def fixed(self, setting: Setting) -> Fits:
        """A setting that no images chose."""
        return [setting] * len(self.training)

    def each_distinct(self, fits: Fits) -> Iterator[tuple[Setting, Outcome, list[int]]]:
        """``distinct``, with each setting's outcome on all images."""
        for setting, users in distinct(fits):
            yield setting, self._trials.outcome(setting), users

    def held_out(self, fits: Fits, coco: bool = False) -> Outcome:
        """Each image under the setting of the fit that did not see it. With ``coco`` its scores
        serve only for mAP: see ``pooled_for_map``."""
        if not coco:
            return self._trials.outcome_by_fold(fits[:-1], self.of_image)
        return self.pooled_for_map(
            (self._trials.outcome(setting, coco), folds) for setting, folds in distinct(fits[:-1])
        )

    def pooled_for_map(self, outcomes: Iterable[tuple[Outcome, list[int]]]) -> Outcome:
        """From outcomes on all images, each with the folds that it was chosen without.

        mAP ranks detections across images, and the folds' settings score on different scales. So
        each score is replaced by its rank in its class, among those of the same setting.
        """
        parts = []
        for outcome, folds in outcomes:
            ranked = outcome._replace(scores=-_ranks_in_class(outcome))
            parts.append(ranked.take(np.isin(self.of_image[outcome.images], folds)))
        return Outcome.joined(parts)

    def gain(self, held_out: Scorer, baseline: Scorer) -> tuple[float, tuple[float, float]]:
        """How much higher the held-out merit is than the baseline's, and the 95% interval of that.

        The error is the jackknife's, over the folds. Unlike resamples of the images, that includes
        the chance in choosing each fold's setting.
        """
        *without_each, gain = (held_out(seen)[0] - baseline(seen)[0] for seen in self.training)
        freedom = len(without_each) - 1
        half_width = _student_t(freedom) * math.sqrt(freedom * np.var(without_each))
        return gain, (gain - half_width, gain + half_width)

    def resamples(self) -> Iterator[np.ndarray]:
        """How often each image counts, in draws that are the same at every call."""
        count, rng = self.distinct_image.max() + 1, np.random.default_rng([self._seed, 1])
        for _ in range(RESAMPLES):
            draws = np.bincount(rng.integers(count, size=count), None, count)
            yield draws[self.distinct_image].astype(np.float64)


def _student_t(freedom: int) -> float:
    """The 97.5% quantile. Past the table, the formula is off by less than 0.01."""
    return _T_QUANTILES[freedom - 1] if freedom <= len(_T_QUANTILES) else 1.96 + 2.4 / (freedom - 1)


def _ranks_in_class(outcome: Outcome) -> np.ndarray:
    """How many detections of the same class have a higher score."""
    order = np.lexsort((-outcome.scores, outcome.labels))
    labels, scores = outcome.labels[order], outcome.scores[order]
    is_first = np.r_[True, (labels[1:] != labels[:-1]) | (scores[1:] != scores[:-1])][: len(order)]
    ranks = np.empty(len(order))
    firsts_of_equals = np.maximum.accumulate(np.arange(len(order)) * is_first)
    ranks[order] = firsts_of_equals - labels.searchsorted(labels)
    return ranks
