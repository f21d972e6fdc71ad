"""Fitting ``postproc.calibration``, and measuring the calibration error. Imports no mm* package."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..core.stages.calibration import ScoreMap
from ..errors import InputError

__all__ = ['Reliability', 'ScoreMap', 'fit', 'reliability']

#: The map has a knot where the Platt fit reaches each of these probabilities.
_LEVELS = np.array([0.003, 0.02, 0.08, 0.2, 0.4, 0.6, 0.8, 0.92])
#: At each knot, the Platt fit is a prior worth this many detections.
_PRIOR_DETECTIONS = 30.0
#: A flatter map would merge float32 scores that differ by more than about a millionth.
_MIN_SLOPE = 0.05
_DIGITS = 5


class Reliability(NamedTuple):
    """A reliability diagram: equal-width score bins from 0 to 1. Empty bins have NaN means."""

    scores: np.ndarray  # the mean score
    correct: np.ndarray  # the fraction of true positives
    counts: np.ndarray  # the sum of the weights

    @property
    def error(self) -> float:
        """The expected calibration error (ECE), or 0 without data."""
        gaps = np.nansum(self.counts * np.abs(self.scores - self.correct))
        return float(gaps / self.counts.sum()) if self.counts.any() else 0.0


def reliability(
    scores: ArrayLike, correct: ArrayLike, weights: ArrayLike | None = None, bins: int = 10
) -> Reliability:
    """Compute a reliability diagram.

    Args:
        scores: (n,) scores from 0 to 1.
        correct: (n,) whether each detection is a true positive, or a fraction from 0 to 1.
        weights: (n,) how often each detection counts. The default is 1.
        bins: The number of equal-width score bins.

    Returns:
        The mean score, the precision and the total weight of each bin.
    """
    scores, correct, weights = _checked(scores, correct, weights)
    bin_indices = np.minimum(scores * bins, bins - 1).astype(np.int64)
    counts = np.bincount(bin_indices, weights, bins)
    sums = (np.bincount(bin_indices, weights * column, bins) for column in (scores, correct))
    mean_score, precision = (total / np.where(counts > 0, counts, np.nan) for total in sums)
    return Reliability(mean_score, precision, counts)


def fit(
    scores: ArrayLike, correct: ArrayLike, weights: ArrayLike | None = None
) -> list[tuple[float, float]]:
    """Fit a ``postproc.calibration`` that maps scores to the probability of a true positive.

    Platt scaling is fitted first, and then serves as the prior of a piecewise-linear fit.

    Args:
        scores: (n,) scores from 0 to 1.
        correct: (n,) whether each detection is a true positive, or a fraction from 0 to 1.
        weights: (n,) how often each detection counts. The default is 1.

    Returns:
        The (old score, new score) knots. Without data there are none, which changes no score.
    """
    scores, correct, weights = _checked(scores, correct, weights)
    if len(scores) == 0:
        return []
    slope, shift = _platt_fit(_logit(scores), correct, weights)
    old = np.append(_sigmoid((_logit(_LEVELS) - shift) / slope), [0, 1])
    old = _rounded_knots(old.clip(scores.min(), scores.max()))
    prior = _sigmoid(slope * _logit(old) + shift)
    new = _monotonic(old, _least_squares(old, prior, scores, correct, weights))
    return [(float(a), round(float(b), _DIGITS + 2)) for a, b in zip(old, new)]


def _checked(
    scores: ArrayLike, correct: ArrayLike, weights: ArrayLike | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    scores, correct = np.asarray(scores, np.float64), np.asarray(correct, np.float64)
    weights = np.ones_like(scores) if weights is None else np.asarray(weights, np.float64)
    if not (scores.ndim == 1 and scores.shape == correct.shape == weights.shape):
        raise InputError('calibration needs one score, label and weight for each detection')
    if not (np.isfinite(scores + weights) & (weights >= 0) & (correct >= 0) & (correct <= 1)).all():
        raise InputError('calibration needs finite scores, labels in 0..1 and non-negative weights')
    counted = weights > 0
    return scores[counted].clip(0, 1), correct[counted], weights[counted]


def _logit(probabilities: np.ndarray) -> np.ndarray:
    probabilities = probabilities.clip(1e-6, 1 - 1e-6)
    return np.log(probabilities / (1 - probabilities))


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(logits / 2)


def _platt_fit(logits: np.ndarray, correct: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """Platt scaling, sigmoid(slope * logit + shift), regularised towards the identity."""
    inputs, identity = np.stack((logits, np.ones_like(logits))), np.array([1.0, 0.0])

    def loss(params: np.ndarray) -> float:
        fitted = params @ inputs
        log_loss = weights @ (np.logaddexp(0, fitted) - correct * fitted)
        return float(log_loss + 0.5 * np.sum((params - identity) ** 2))

    params = identity
    for _ in range(50):
        probabilities = _sigmoid(params @ inputs)
        gradient = inputs @ (weights * (probabilities - correct)) + params - identity
        hessian = (inputs * (weights * probabilities * (1 - probabilities))) @ inputs.T + np.eye(2)
        step, before = np.linalg.lstsq(hessian, gradient, rcond=None)[0], loss(params)
        while np.abs(step).max() > 1e-4 and loss(params - step) > before:
            step = step / 2
        params = params - step
        if np.abs(step).max() <= 1e-4:
            break
    slope = max(params[0], 0.1)  # preserve the ranking even if the scores are uninformative
    return slope, params[1] + (params[0] - slope) * np.average(logits, weights=weights)


def _rounded_knots(old: np.ndarray) -> np.ndarray:
    """Round the knots to distinct values above 0, so that a score of 0 maps to 0."""
    return np.unique(np.maximum(old.round(_DIGITS), 10.0**-_DIGITS))


def _least_squares(
    old: np.ndarray, prior: np.ndarray, scores: np.ndarray, correct: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """The values at the knots ``old`` of a piecewise-linear fit, shrunk towards ``prior``."""
    basis = np.stack([np.interp(scores, old, point) for point in np.eye(len(old))])
    weighted = basis * weights
    return np.linalg.solve(
        weighted @ basis.T + _PRIOR_DETECTIONS * np.eye(len(old)),
        weighted @ correct + _PRIOR_DETECTIONS * prior,
    )


def _monotonic(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Values near ``new`` that increase with at least ``_MIN_SLOPE``, from (0, 0) to (1, 1)."""
    excess = (new - _MIN_SLOPE * old).clip(0, 1 - _MIN_SLOPE)
    raised, lowered = np.maximum.accumulate(excess), np.minimum.accumulate(excess[::-1])[::-1]
    return _MIN_SLOPE * old + (raised + lowered) / 2
