"""Scores on images that had no say in the setting."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Callable, List

import numpy as np

from ...errors import InputError
from ..score.objectives import Objective
from ..score.trials import Outcome, Setting, Trials

RESAMPLES = 500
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
    """The images, dealt into folds. A search makes a *fit* without each, and a last one on all."""

    def __init__(self, trials: Trials, count: int, seed: int) -> None:
        self._trials, self._seed = trials, seed
        is_empty = np.bincount(trials.object_images, minlength=trials.images) == 0
        require_enough(np.count_nonzero(~is_empty), count)
        # Images with objects are dealt first, so that every fold gets some.
        dealt = np.lexsort((np.random.default_rng(seed).random(trials.images), is_empty))
        self.of_image = np.argsort(dealt) % count
        #: For each fit, 1 for the images that it may see and 0 for the others.
        self.training = [(self.of_image != fold).astype(np.float64) for fold in range(count + 1)]

    def part(self, share: float) -> tuple[Trials, Folds]:
        """A random share of the images, each still in its fold."""
        is_kept = np.random.default_rng([self._seed, 2]).random(self._trials.images) < share
        part = copy.copy(self)
        part._trials, part.of_image = self._trials.part(is_kept), self.of_image[is_kept]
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
        """Each image under the setting of the fit that did not see it."""
        return self._trials.outcome_by_fold(fits[:-1], self.of_image, coco)

    def scorer(self, objective: Objective, held_out: Outcome) -> Callable[[np.ndarray], float]:
        """From how often each image counts to the merit: for mAP, the mean of the folds' own."""
        groups = [1 - seen for seen in self.training[:-1]] if objective.coco else self.training[-1:]
        scorers = [
            objective.scorer(self._trials, held_out.take(group[held_out.images] > 0))
            for group in groups
        ]
        return lambda weights: float(np.mean([s(weights * g)[0] for s, g in zip(scorers, groups)]))

    def resamples(self) -> Iterator[np.ndarray]:
        """How often each image counts, in draws that are the same at every call."""
        images, rng = self._trials.images, np.random.default_rng([self._seed, 1])
        for _ in range(RESAMPLES):
            yield np.bincount(rng.integers(images, size=images), None, images).astype(np.float64)
