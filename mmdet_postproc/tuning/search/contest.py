"""The steps of a search against each other, on images that had no say in them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ..score.objectives import Objective
from ..score.trials import Trials
from .folds import Fits, Folds
from .result import Step

#: Steps cannot be told apart if their held-out scores are within this many standard errors of
#: their difference. The usual one whole error gives away much of what small data can gain.
_TOO_CLOSE = 0.25
#: A smaller gain is not worth a longer config, however sure it is.
_MIN_GAIN = 0.001


class Entry:
    """One step's settings, scored. ``fitted`` and ``held_out`` are merits of what is reported."""

    def __init__(
        self, trials: Trials, objective: Objective, folds: Folds, name: str, fits: Fits
    ) -> None:
        self.name, self.fits, self._folds = name, fits, folds
        self._objective = objective = objective.reported
        fitted = trials.outcome(fits[-1], objective.coco)
        is_fixed = all(setting == fits[-1] for setting in fits)
        held_out = fitted if is_fixed else folds.held_out(fits, objective.coco)
        self.counts, self.held_out_counts = trials.counts(fitted), trials.counts(held_out)
        signs = (fitted.ious == 0) * 1.0 - (fitted.ious > 0)
        self._mistakes = np.bincount(fitted.images, signs, trials.images)
        everything = folds.training[-1]
        self.fitted = objective.scorer(trials, fitted)(everything)[0]
        self.scorer = objective.scorer(trials, held_out)
        self.held_out = self.scorer(everything)[0]

    @cached_property
    def resampled(self) -> np.ndarray:
        """``held_out`` on resamples of the images, which are the same for all entries."""
        return np.array([self.scorer(weights)[0] for weights in self._folds.resamples()])

    def step(self, title: str) -> Step:
        shown, counts = self._objective.shown, (self.counts, self.held_out_counts)
        scores = shown(self.fitted), shown(self.held_out)
        return Step(self.name, title, self.fits[-1], *scores, *counts, self._mistakes)


def winner(entries: Sequence[Entry]) -> Entry:
    """The first entry that cannot be told from the best. They are listed from simple to complex."""
    best = max(entries, key=lambda entry: entry.held_out)

    def is_as_good(entry: Entry) -> bool:
        behind = best.held_out - entry.held_out
        return behind < _MIN_GAIN or behind < _TOO_CLOSE * np.std(best.resampled - entry.resampled)

    return next(filter(is_as_good, entries))
