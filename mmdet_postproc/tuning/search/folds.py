"""Cross-validation folds, the bootstrap, and the confidence interval of a gain."""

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
#: A step's setting as fitted without each fold, followed by its setting as fitted on all images.
Fits = List[Setting]


def require_enough(images_with_objects: int, folds: int) -> None:
    """Raise ``InputError`` unless every fold can get an image with objects."""
    if images_with_objects == 0:
        raise InputError('the ground truth has no objects: it is empty, or all of it is crowds')
    if images_with_objects < folds:
        remedy = 'lower --folds' if images_with_objects > 1 else 'label more images'
        raise InputError(
            f'{folds} folds need at least {folds} images with objects, but the split has '
            f'{images_with_objects}: {remedy}'
        )


def distinct(fits: Fits) -> Iterator[tuple[Setting, list[int]]]:
    """Yield each distinct setting with the indices of the fits that use it."""
    for index, setting in enumerate(fits):
        fit_indices = [fit for fit, other in enumerate(fits) if other == setting]
        if fit_indices[0] == index:
            yield setting, fit_indices


class Folds:
    """A k-fold split of the images.

    A search makes one *fit* without each fold, and a final fit on all images. Duplicate images are
    in the same fold, and are resampled together.
    """

    def __init__(self, trials: Trials, count: int, seed: int) -> None:
        self._trials, self._seed = trials, seed
        require_enough(len(np.unique(trials.object_images)), count)
        #: True if there are so few distinct images that duplicates must go into different folds.
        self.splits_copies = len(np.unique(trials.copies[trials.object_images])) < count
        copies = np.arange(trials.images) if self.splits_copies else trials.copies
        firsts, self.distinct_image = np.unique(copies, return_inverse=True)
        objects = np.bincount(self.distinct_image[trials.object_images], minlength=len(firsts))
        # Images with objects are assigned first, so that every fold gets some.
        shuffled = np.lexsort((np.random.default_rng(seed).random(len(firsts)), objects == 0))
        self.of_image = (np.argsort(shuffled) % count)[self.distinct_image]
        #: For each fit, the image weights: 1 for its training images and 0 for the held-out ones.
        self.training = [(self.of_image != fold).astype(np.float64) for fold in range(count + 1)]

    def part(self, fraction: float) -> tuple[Trials, Folds]:
        """A random fraction of the images, which keep their folds."""
        is_kept = np.random.default_rng([self._seed, 2]).random(self._trials.images) < fraction
        part = copy.copy(self)
        part._trials, part.of_image = self._trials.part(is_kept), self.of_image[is_kept]
        part.distinct_image = self.distinct_image[is_kept]
        part.training = [weights[is_kept] for weights in self.training]
        return part._trials, part

    def fixed(self, setting: Setting) -> Fits:
        """The fits of a setting that does not depend on the data."""
        return [setting] * len(self.training)

    def each_distinct(self, fits: Fits) -> Iterator[tuple[Setting, Outcome, list[int]]]:
        """``distinct``, with each setting's outcome on all images."""
        for setting, fit_indices in distinct(fits):
            yield setting, self._trials.outcome(setting), fit_indices

    def held_out(self, fits: Fits, coco: bool = False) -> Outcome:
        """Evaluate each image under the fit that held it out.

        With ``coco``, the scores are ranks that are valid only for mAP: see ``pooled_for_map``.
        """
        if not coco:
            return self._trials.outcome_by_fold(fits[:-1], self.of_image)
        return self.pooled_for_map(
            (self._trials.outcome(setting, coco), folds) for setting, folds in distinct(fits[:-1])
        )

    def pooled_for_map(self, outcomes: Iterable[tuple[Outcome, list[int]]]) -> Outcome:
        """Pool the held-out detections of several settings for mAP.

        mAP ranks detections across images, but the settings' scores are on different scales. So
        each score is replaced by its rank within its class, under the same setting.

        Args:
            outcomes: Each setting's outcome on all images, with the folds that it held out.
        """
        parts = []
        for outcome, folds in outcomes:
            ranked = outcome._replace(scores=-_ranks_in_class(outcome))
            parts.append(ranked.take(np.isin(self.of_image[outcome.images], folds)))
        return Outcome.joined(parts)

    def gain(self, held_out: Scorer, baseline: Scorer) -> tuple[float, tuple[float, float]]:
        """The held-out merit minus the baseline's, and the 95% confidence interval of that gain.

        The standard error is a jackknife over the folds. Unlike a bootstrap over images, it
        includes the variance of fitting each fold's setting.
        """
        *jackknife, gain = (
            held_out(weights)[0] - baseline(weights)[0] for weights in self.training
        )
        dof = len(jackknife) - 1
        half_width = _student_t(dof) * math.sqrt(dof * np.var(jackknife))
        return gain, (gain - half_width, gain + half_width)

    def resamples(self) -> Iterator[np.ndarray]:
        """Yield the image weights of bootstrap resamples, which are the same at every call."""
        count, rng = self.distinct_image.max() + 1, np.random.default_rng([self._seed, 1])
        for _ in range(RESAMPLES):
            draws = np.bincount(rng.integers(count, size=count), None, count)
            yield draws[self.distinct_image].astype(np.float64)


def _student_t(dof: int) -> float:
    """The 97.5% quantile of Student's t. Beyond the table, the error is below 0.01."""
    return _T_QUANTILES[dof - 1] if dof <= len(_T_QUANTILES) else 1.96 + 2.4 / (dof - 1)


def _ranks_in_class(outcome: Outcome) -> np.ndarray:
    """How many detections of the same class have a higher score."""
    order = np.lexsort((-outcome.scores, outcome.labels))
    labels, scores = outcome.labels[order], outcome.scores[order]
    is_first = np.r_[True, (labels[1:] != labels[:-1]) | (scores[1:] != scores[:-1])][: len(order)]
    ranks = np.empty(len(order))
    tie_starts = np.maximum.accumulate(np.arange(len(order)) * is_first)
    ranks[order] = tie_starts - labels.searchsorted(labels)
    return ranks
