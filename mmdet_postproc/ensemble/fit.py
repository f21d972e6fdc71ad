"""Fitting each file's calibration and weight to labelled images, with the tuner's folds and mAP."""

from __future__ import annotations

from typing import Callable, NamedTuple, Sequence

import numpy as np
from tqdm import tqdm

from ..coco_files import Truth
from ..core.instances import Instances
from ..errors import InputError
from ..tuning.collect.results_file import trials_of
from ..tuning.score.objectives import MeanAP
from ..tuning.score.trials import Outcome, Trials
from ..tuning.search.calibrate import fitted_points
from ..tuning.search.folds import Folds
from .fusion import Ensemble, Member

FOLDS = 5
#: A file's weight is (its mAP / the best file's) to one of these powers. One number for all the
#: files holds up on few images, and spans all from equal weights to the best file alone.
_POWERS = (0, 2, 4, 8, 16, 32, 64, np.inf)
_LEAST_WEIGHT = 0.02


class Choice(NamedTuple):
    name: str
    members: list[Member]
    #: The mAP over the best file's, on images that had no say in the fit, and its 95% interval.
    gain: float
    interval: tuple[float, float]
    #: The same gain on all images, as the command's table shows it.
    fitted_gain: float


def winner(choices: Sequence[Choice]) -> Choice:
    """The first with the best held-out gain, of those that lose nothing on all images."""
    eligible = [choice for choice in choices if choice.fitted_gain >= 0]
    return max(eligible, key=lambda choice: round(choice.gain, 4))


def fit(ensemble: Ensemble, truth: Truth) -> list[Choice]:
    """The best file alone, no fit, and the fit: the simplest first."""
    with_objects = len(np.unique(truth.images[~truth.crowds]))
    if with_objects < FOLDS:
        raise InputError(
            f'a fit needs at least {FOLDS} images with objects, and {truth.path} has {with_objects}'
        )
    alone = []
    for model in ensemble.models:
        trials = trials_of(model, truth)
        alone.append(trials.outcome(trials.start, coco=True))
    folds = Folds(trials, FOLDS, seed=0)

    def fused(members: Sequence[Member]) -> Outcome:
        return _outcome(trials, list(ensemble.detections(members, range(trials.images))))

    training = tqdm(folds.training, desc='Fitting', delay=1, leave=False)
    *by_fold, (members, outcome) = (_best_members(trials, alone, fused, seen) for seen in training)
    held_out = folds.pooled_for_map((own, [fold]) for fold, (_, own) in enumerate(by_fold))

    once = folds.training[-1]
    best = int(np.argmax([_mean_ap(trials, each, once) for each in alone]))
    only_best = [Member(float(index == best)) for index in range(len(alone))]
    best_alone = fused(only_best)  # with the user's thresholds and caps
    baseline, plain = MeanAP().scorer(trials, best_alone), [Member()] * len(alone)

    def choice(name: str, members: list[Member], fitted: Outcome, held_out: Outcome) -> Choice:
        gain, interval = folds.gain(MeanAP().scorer(trials, held_out), baseline)
        fitted_gain = _mean_ap(trials, fitted, once) - baseline(once)[0]
        return Choice(name, members, gain, interval, fitted_gain)

    unfitted = fused(plain)
    return [
        Choice('the best file alone', only_best, 0.0, (0.0, 0.0), 0.0),
        choice('equal weights, scores as they are', plain, unfitted, unfitted),
        choice('fitted calibration and weights', members, outcome, held_out),
    ]


def _best_members(
    trials: Trials,
    alone: Sequence[Outcome],
    fused: Callable[[Sequence[Member]], Outcome],
    seen: np.ndarray,
) -> tuple[list[Member], Outcome]:
    """The fit to the images that are ``seen``, and its outcome on all images."""
    judged = (each.judged(seen) for each in alone)
    calibrations = [fitted_points(each.scores, each.ious > 0) for each in judged]
    merits = np.array([_mean_ap(trials, each, seen) for each in alone]) + 1e-9
    weights = ((merits / merits.max()) ** np.array(_POWERS)[:, None]).round(3)
    weights[weights < _LEAST_WEIGHT] = 0
    distinct = dict.fromkeys(map(tuple, weights.tolist()))
    offers = (list(map(Member, row, calibrations)) for row in distinct)
    tried = ((members, fused(members)) for members in offers)
    return max(tried, key=lambda pair: _mean_ap(trials, pair[1], seen))


def _mean_ap(trials: Trials, outcome: Outcome, weights: np.ndarray) -> float:
    return MeanAP().scorer(trials, outcome)(weights)[0]


def _outcome(trials: Trials, found: Sequence[Instances]) -> Outcome:
    """As in COCO's evaluation, detections of a category that the truth lacks are left out."""
    known = [each[each.labels < trials.classes] for each in found]
    return Outcome.joined(
        [
            trials.match(shard, known[shard.first : shard.first + len(shard.order)], coco=True)[0]
            for shard in trials.store
        ]
    )
