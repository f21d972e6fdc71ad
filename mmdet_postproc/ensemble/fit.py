"""Fitting each file's calibration and weight to labelled images, with the tuner's folds and mAP."""

from __future__ import annotations

from typing import Callable, NamedTuple, Sequence

import numpy as np
from tqdm import tqdm

from ..coco_files import Truth
from ..core.candidates import Detections
from ..core.options import HeadTraits
from ..errors import InputError
from ..tuning.collect.results_file import shards_of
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


def fit(ensemble: Ensemble, truth: Truth) -> list[Choice]:
    """The best file alone, no fit, and the fit: the simplest first."""
    with_objects = len(np.unique(truth.images[~truth.crowds]))
    if with_objects < FOLDS:
        raise InputError(
            f'a fit needs at least {FOLDS} images with objects, and {truth.path} has {with_objects}'
        )
    alone = []
    for model in ensemble.models:
        trials = Trials(shards_of(model, truth), HeadTraits(), dict(nms=None), finished=True)
        alone.append(trials.outcome(trials.start, coco=True))
    folds = Folds(trials, FOLDS, seed=0)

    def fused(members: Sequence[Member]) -> Outcome:
        return _outcome(trials, list(ensemble.detections(members, range(trials.images))))

    parts = []
    for fold, seen in enumerate(tqdm(folds.training, desc='Fitting', delay=1, leave=False)):
        members, outcome = _best_members(trials, alone, fused, seen)
        parts.append(outcome.take(folds.of_image[outcome.images] == fold))

    best = int(np.argmax([_mean_ap(trials, each, folds.training[-1]) for each in alone]))
    baseline, plain = folds.scorer(MeanAP(), alone[best]), [Member()] * len(alone)
    baselines = np.array([baseline(weights) for weights in folds.resamples()])

    def choice(name: str, members: list[Member], held_out: Outcome) -> Choice:
        score, once = folds.scorer(MeanAP(), held_out), folds.training[-1]
        gains = np.array([score(weights) for weights in folds.resamples()]) - baselines
        low, high = np.percentile(gains, (2.5, 97.5)).tolist()
        return Choice(name, members, score(once) - baseline(once), (low, high))

    only_best = [Member(float(index == best)) for index in range(len(alone))]
    return [
        Choice('the best file alone', only_best, 0.0, (0.0, 0.0)),
        choice('equal weights, scores as they are', plain, fused(plain)),
        choice('fitted calibration and weights', members, Outcome.joined(parts)),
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


def _outcome(trials: Trials, found: Sequence[Detections]) -> Outcome:
    """As in COCO's evaluation, detections of a category that the truth lacks are left out."""
    known = [Detections._make(f[each.labels < trials.classes] for f in each) for each in found]
    return Outcome.joined(
        [
            trials.match(shard, known[shard.first : shard.first + len(shard.order)], coco=True)[0]
            for shard in trials.store
        ]
    )
