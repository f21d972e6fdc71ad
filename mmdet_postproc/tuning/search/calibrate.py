"""Giving a setting the ``calibration`` under which a score is the share of boxes that is right."""

from __future__ import annotations

import numpy as np

from ...core.config.values import refuse
from .. import calibration
from ..plan import Plan
from ..score.objectives import F1
from ..score.trials import Outcome, Setting, Trials, changed
from .folds import Fits, Folds
from .result import USUAL_THRESHOLD, Calibration

#: Lower scores are left out of the calibration error. There are so many of them, all about right
#: in saying "wrong", that they would hide any error in the others.
LEAST_SCORE = 0.05
# Scores are fitted in bins of the logit, of which this many reach from 0 to 1.
_BINS, _MOST_LOGIT = 512, 16


def calibrates(trials: Trials, plan: Plan) -> bool:
    if plan.calibrate is None:
        return (plan.objective == 'map' or trials.finished) and not trials.is_rescored
    if plan.calibrate and trials.is_rescored:
        refuse('calibrate', True, 'this head multiplies each score by another after the plugin')
    return plan.calibrate


def fitted_points(scores: np.ndarray, right: np.ndarray) -> list[tuple[float, float]]:
    """``calibration.fit``, in a time that hardly grows with the number of detections."""
    inner = scores.clip(1e-6, 1 - 1e-6)
    bins = ((np.log(inner / (1 - inner)) / _MOST_LOGIT + 1) * (_BINS / 2)).astype(np.int64)
    counts = np.bincount(bins)
    used = np.flatnonzero(counts)
    means, shares = (np.bincount(bins, column)[used] / counts[used] for column in (scores, right))
    return calibration.fit(means, shares, counts[used])


def usual_f1(trials: Trials, judged: Outcome, seen: np.ndarray, calibrate: bool) -> float:
    """The F1 on these images at the usual threshold, after a calibration on them or without."""
    threshold, rows = USUAL_THRESHOLD, seen[judged.images] > 0
    if calibrate:
        own = calibration.ScoreMap(fitted_points(judged.scores[rows], judged.ious[rows] > 0))
        threshold = np.interp(threshold, own.new, own.old)
    return float(F1().merit(trials.counts_from([threshold], judged, seen)[0]))


def calibrated(trials: Trials, folds: Folds, fits: Fits) -> Fits:
    """The same detections under new scores. Thresholds move with the scores."""
    result = list(fits)
    bare = [changed(setting, conf_thr=None, calibration=None) for setting in fits]
    for _, outcome, users in folds.each_distinct(bare):
        for fit in users:
            seen = outcome.judged(folds.training[fit])
            result[fit] = _with_map(trials, fits[fit], fitted_points(seen.scores, seen.ious > 0))
    return result


def _with_map(trials: Trials, setting: Setting, points: list[tuple[float, float]]) -> Setting:
    old = trials.stages(setting).limit_tables.conf_thr
    new = calibration.ScoreMap(points)(old.clip(0)).astype(np.float64).round(5).tolist()
    conf_thr = None if np.isinf(old).all() else new if len(new) > 1 else new[0]
    return changed(setting, calibration=points or None, conf_thr=conf_thr)


def measured(trials: Trials, folds: Folds, fits: Fits) -> Calibration:
    """The starting config's scores, and those of ``fits`` on held-out images."""
    before = trials.outcome(changed(trials.start, conf_thr=None))
    after = folds.held_out([changed(setting, conf_thr=None) for setting in fits])
    return Calibration(_reliability(before), _reliability(after))


def _reliability(outcome: Outcome) -> calibration.Reliability:
    judged = outcome.take(outcome.scores >= LEAST_SCORE).judged()
    return calibration.reliability(judged.scores, judged.ious > 0)
