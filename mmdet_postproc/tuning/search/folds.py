"""Scores on images that had no say in the setting."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Callable

import numpy as np

from ...errors import InputError
from ..score.objectives import Objective
from ..score.trials import Outcome, Setting, Trials

RESAMPLES = 500


def require_enough(images_with_objects: int, folds: int) -> None:
    if images_with_objects < folds:
        raise InputError(
            f'{folds} folds need as many images with objects, and the split has '
            f'{images_with_objects}' + ': lower --folds' * (images_with_objects > 1)
        )


class Folds:
    """The images, dealt into folds. A search makes a *fit* without each, and a last one on all."""

    def __init__(self, trials: Trials, count: int, seed: int) -> None:
        self._trials, self._rng = trials, np.random.default_rng(seed)
        is_empty = np.bincount(trials.object_images, minlength=trials.images) == 0
        require_enough(np.count_nonzero(~is_empty), count)
        # Images with objects are dealt first, so that every fold gets some.
        dealt = np.lexsort((self._rng.random(trials.images), is_empty))
        self.of_image = np.argsort(dealt) % count
        #: For each fit, 1 for the images that it may see and 0 for the others.
        self.training = [(self.of_image != fold).astype(np.float64) for fold in range(count + 1)]

    def held_out(self, fits: Sequence[Setting], objective: Objective) -> Outcome:
        return self._trials.outcome_by_fold(fits, self.of_image, objective.coco)

    def gain(
        self, objective: Objective, held_out: Outcome, start: Outcome
    ) -> Callable[[np.ndarray], float]:
        """From how often each image counts to the gain in merit over the start."""
        groups = self.training[-1:]
        if objective.coco:
            groups = [1 - seen for seen in self.training[:-1]]
        scorers = [
            [objective.scorer(self._trials, o.take(group[o.images] > 0)) for o in (held_out, start)]
            for group in groups
        ]

        def gain(weights: np.ndarray) -> float:
            parts = zip((weights * group for group in groups), scorers)
            return float(np.mean([new(each)[0] - old(each)[0] for each, (new, old) in parts]))

        return gain

    def interval(self, gain: Callable[[np.ndarray], float]) -> tuple[float, float]:
        """The central 95% of the gain over resamples of the images. The fits stay as they are."""
        images = self._trials.images
        draws = (self._rng.integers(images, size=images) for _ in range(RESAMPLES))
        gains = [gain(np.bincount(draw, minlength=images).astype(np.float64)) for draw in draws]
        low, high = np.percentile(gains, (2.5, 97.5))
        return float(low), float(high)
