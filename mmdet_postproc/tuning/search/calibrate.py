"""Adding a ``calibration`` to a setting, so that scores estimate precision."""

from __future__ import annotations

import numpy as np

from ...core.config.values import refuse
from .. import calibration
from ..plan import Plan
from ..score.objectives import F1
from ..score.trials import Outcome, Setting, Trials, changed
from .folds import Fits, Folds
from .result import DEFAULT_THRESHOLD, CalibrationReport

#: Lower scores are excluded from the calibration error. They are so numerous, and so easy to
#: calibrate, that they would hide any error at higher scores.
MIN_RELIABILITY_SCORE = 0.05
# Scores are binned by their logit before fitting, in this many bins over this range.
_BINS, _MAX_LOGIT = 512, 16


def calibrates(trials: Trials, plan: Plan) -> bool:
    """Whether the search fits a calibration."""
    if plan.calibrate is None:
        return (plan.objective == 'map' or trials.finished) and not trials.is_rescored
    if plan.calibrate and trials.is_rescored:
        refuse('calibrate', True, 'this head multiplies each score by another after the plugin')
    return plan.calibrate


def fitted_points(scores: np.ndarray, correct: np.ndarray) -> list[tuple[float, float]]:
    """``calibration.fit`` on binned scores, whose cost hardly depends on their number."""
    clipped = scores.clip(1e-6, 1 - 1e-6)
    bins = ((np.log(clipped / (1 - clipped)) / _MAX_LOGIT + 1) * (_BINS / 2)).astype(np.int64)
    counts = np.bincount(bins)
    used = np.flatnonzero(counts)
    means, precisions = (
        np.bincount(bins, column)[used] / counts[used] for column in (scores, correct)
    )
    return calibration.fit(means, precisions, counts[used])


def default_threshold_f1(
    trials: Trials, evaluated: Outcome, weights: np.ndarray, calibrate: bool
) -> float:
    """F1 at ``DEFAULT_THRESHOLD`` on the weighted images, optionally after calibrating on them."""
    threshold, rows = DEFAULT_THRESHOLD, weights[evaluated.images] > 0
    if calibrate:
        score_map = calibration.ScoreMap(
            fitted_points(evaluated.scores[rows], evaluated.ious[rows] > 0)
        )
        threshold = np.interp(threshold, score_map.new, score_map.old)
    return float(F1().merit(trials.counts_from([threshold], evaluated, weights)[0]))


def calibrated(trials: Trials, folds: Folds, fits: Fits) -> Fits:
    """Add a calibration to each fit, and map its thresholds so that it keeps the same boxes."""
    result = list(fits)
    uncalibrated = [changed(setting, conf_thr=None, calibration=None) for setting in fits]
    for _, outcome, fit_indices in folds.each_distinct(uncalibrated):
        for fit in fit_indices:
            training = outcome.evaluated(folds.training[fit])
            result[fit] = _with_map(
                trials, fits[fit], fitted_points(training.scores, training.ious > 0)
            )
    return result


def _with_map(trials: Trials, setting: Setting, points: list[tuple[float, float]]) -> Setting:
    old = trials.stages(setting).limit_tables.conf_thr
    new = calibration.ScoreMap(points)(old.clip(0)).astype(np.float64).round(5).tolist()
    conf_thr = None if np.isinf(old).all() else new if len(new) > 1 else new[0]
    return changed(setting, calibration=points or None, conf_thr=conf_thr)


def measured(trials: Trials, folds: Folds, fits: Fits) -> CalibrationReport:
    """The reliability of the starting config, and of ``fits`` on held-out images."""
    before = trials.outcome(changed(trials.start, conf_thr=None))
    after = folds.held_out([changed(setting, conf_thr=None) for setting in fits])
    return CalibrationReport(_reliability(before), _reliability(after))


def _reliability(outcome: Outcome) -> calibration.Reliability:
    evaluated = outcome.take(outcome.scores >= MIN_RELIABILITY_SCORE).evaluated()
    return calibration.reliability(evaluated.scores, evaluated.ious > 0)
