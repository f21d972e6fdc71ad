"""Model selection: choose among alternatives by their cross-validated scores."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TypeVar

import numpy as np

from ..score.objectives import Objective, Scorer
from ..score.trials import Trials
from .folds import Fits, Folds
from .result import Step

#: Held-out scores tie if they are within this many standard errors of their difference. The usual
#: one-standard-error rule gives up much of the gain on small data sets.
_TIE_STANDARD_ERRORS = 0.25
#: A smaller gain does not justify a more complex config, even if it is significant.
_MIN_GAIN = 0.001


class HeldOutScore:
    """The cross-validated merit of one alternative, from a scorer of its held-out detections."""

    def __init__(self, scorer: Scorer, folds: Folds) -> None:
        self.scorer, self._folds = scorer, folds
        self.held_out = scorer(folds.training[-1])[0]

    @cached_property
    def bootstrap(self) -> np.ndarray:
        """``held_out`` on bootstrap resamples, which are the same for all alternatives."""
        return np.array([self.scorer(weights)[0] for weights in self._folds.resamples()])


class ScoredStep(HeldOutScore):
    """One step of the search. ``fitted`` and ``held_out`` are merits of the reported objective."""

    def __init__(
        self, trials: Trials, objective: Objective, folds: Folds, name: str, fits: Fits
    ) -> None:
        self.name, self.fits = name, fits
        self._objective = objective = objective.reported
        fitted = trials.outcome(fits[-1], objective.coco)
        is_fixed = all(setting == fits[-1] for setting in fits)
        held_out = fitted if is_fixed else folds.held_out(fits, objective.coco)
        super().__init__(objective.scorer(trials, held_out), folds)
        self.fitted = objective.scorer(trials, fitted)(folds.training[-1])[0]
        self.counts, self.held_out_counts = trials.counts(fitted), trials.counts(held_out)
        signs = (fitted.ious == 0) * 1.0 - (fitted.ious > 0)
        self._fp_minus_tp = np.bincount(fitted.images, signs, trials.images)

    def step(self, title: str) -> Step:
        """The record of this step in the result."""
        return Step(
            name=self.name,
            title=title,
            test_cfg=self.fits[-1],
            fitted=self._objective.to_score(self.fitted),
            held_out=self._objective.to_score(self.held_out),
            counts=self.counts,
            held_out_counts=self.held_out_counts,
            fp_minus_tp=self._fp_minus_tp,
        )


_Scored = TypeVar('_Scored', bound=HeldOutScore)


def select_simplest(alternatives: Sequence[_Scored]) -> _Scored:
    """The first alternative that ties with the best. List them from simple to complex."""
    best = max(alternatives, key=lambda alternative: alternative.held_out)

    def ties_with_best(alternative: _Scored) -> bool:
        gap = best.held_out - alternative.held_out
        if gap < _MIN_GAIN:
            return True
        return gap < _TIE_STANDARD_ERRORS * np.std(best.bootstrap - alternative.bootstrap)

    return next(filter(ties_with_best, alternatives))
