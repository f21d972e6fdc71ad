"""Fitting each file's calibration and weight to labelled images, with the tuner's folds and mAP."""

from __future__ import annotations

from typing import Callable, NamedTuple, Sequence

import numpy as np
from tqdm import tqdm

from ..coco_files import AnnotationFile
from ..core.instances import Instances
from ..errors import InputError
from ..tuning.collect.results_file import trials_of
from ..tuning.score.objectives import MeanAP
from ..tuning.score.trials import Outcome, Trials
from ..tuning.search.calibrate import fitted_points
from ..tuning.search.folds import Folds
from ..tuning.search.model_selection import HeldOutScore, select_simplest
from .fusion import Ensemble, Member

FOLDS = 5
#: A file's weight is (its mAP / the best file's mAP) to one of these powers. A single parameter
#: does not overfit on few images, and ranges from equal weights to the best file alone.
_POWERS = (0, 2, 4, 8, 16, 32, 64, np.inf)
_MIN_WEIGHT = 0.02


class Weighting(NamedTuple):
    """One way to weight and calibrate the files."""

    name: str
    members: list[Member]
    #: The held-out mAP minus the best file's, and the 95% confidence interval of that.
    gain: float
    interval: tuple[float, float]


class EnsembleFit(NamedTuple):
    #: From simple to complex: the best file alone, equal weights, and fitted weights.
    weightings: list[Weighting]
    selected: Weighting


def fit(ensemble: Ensemble, truth: AnnotationFile) -> EnsembleFit:
    """Fit each file's calibration and weight, and compare that with two simpler weightings.

    Args:
        ensemble: The files to fuse.
        truth: The annotations of their images.

    Returns:
        The weightings, and the simplest that ties with the best on held-out images. One whose mAP
        on all images is below the best file's is never selected.
    """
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
    *by_fold, (members, outcome) = (
        _best_members(trials, alone, fused, weights) for weights in training
    )
    held_out = folds.pooled_for_map(
        (fold_outcome, [fold]) for fold, (_, fold_outcome) in enumerate(by_fold)
    )

    all_images = folds.training[-1]
    best = int(np.argmax([_mean_ap(trials, single, all_images) for single in alone]))
    only_best = [Member(float(index == best)) for index in range(len(alone))]
    best_alone = fused(only_best)  # with the user's thresholds and caps
    baseline = HeldOutScore(MeanAP().scorer(trials, best_alone), folds)
    weightings = [Weighting('the best file alone', only_best, 0.0, (0.0, 0.0))]
    eligible = {baseline: weightings[0]}

    equal = [Member()] * len(alone)
    unfitted = fused(equal)
    for name, weighted, on_all_images, on_held_out in (
        ('equal weights, no calibration', equal, unfitted, unfitted),
        ('fitted calibration and weights', members, outcome, held_out),
    ):
        score = HeldOutScore(MeanAP().scorer(trials, on_held_out), folds)
        weightings.append(Weighting(name, weighted, *folds.gain(score.scorer, baseline.scorer)))
        if _mean_ap(trials, on_all_images, all_images) >= baseline.held_out:
            eligible[score] = weightings[-1]
    return EnsembleFit(weightings, eligible[select_simplest(list(eligible))])


def _best_members(
    trials: Trials,
    alone: Sequence[Outcome],
    fused: Callable[[Sequence[Member]], Outcome],
    image_weights: np.ndarray,
) -> tuple[list[Member], Outcome]:
    """Fit to the images with a positive weight, and return the outcome on all images too."""
    evaluated = (outcome.evaluated(image_weights) for outcome in alone)
    calibrations = [fitted_points(outcome.scores, outcome.ious > 0) for outcome in evaluated]
    merits = np.array([_mean_ap(trials, outcome, image_weights) for outcome in alone]) + 1e-9
    weights = ((merits / merits.max()) ** np.array(_POWERS)[:, None]).round(3)
    weights[weights < _MIN_WEIGHT] = 0
    distinct = dict.fromkeys(map(tuple, weights.tolist()))
    alternatives = (list(map(Member, row, calibrations)) for row in distinct)
    tried = ((members, fused(members)) for members in alternatives)
    return max(tried, key=lambda pair: _mean_ap(trials, pair[1], image_weights))


def _mean_ap(trials: Trials, outcome: Outcome, weights: np.ndarray) -> float:
    return MeanAP().scorer(trials, outcome)(weights)[0]


def _outcome(trials: Trials, detections: Sequence[Instances]) -> Outcome:
    """Match the detections, ignoring categories that the truth lacks, as COCO's evaluation does."""
    known = [image[image.labels < trials.classes] for image in detections]
    return Outcome.joined(
        [
            trials.match(shard, known[shard.first : shard.first + len(shard.order)], coco=True)[0]
            for shard in trials.store
        ]
    )
