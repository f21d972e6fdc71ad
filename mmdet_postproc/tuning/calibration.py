"""Fitting ``postproc.calibration``, and measuring how well scores tell what share is right.

All functions take ``scores`` from 0 to 1; ``right``, which is True or False, or a share from 0 to
1; and optionally ``weights``, how often each detection counts. Imports no mm* package.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..core.stages.calibration import ScoreMap
from ..errors import InputError

__all__ = ['Reliability', 'ScoreMap', 'fit', 'reliability']

#: The map gets a point where the smooth fit reaches each of these.
_LEVELS = np.array([0.003, 0.02, 0.08, 0.2, 0.4, 0.6, 0.8, 0.92])
#: The smooth fit counts as this many detections at each point.
_TRUST_IN_SMOOTH = 30.0
#: A flatter map would merge float32 scores that differ by more than about a millionth.
_LEAST_SLOPE = 0.05
_DIGITS = 5


class Reliability(NamedTuple):
    """The detections in bins of equal width, from 0 to 1. An empty bin's means are NaN."""

    scores: np.ndarray  # the mean score
    right: np.ndarray  # the share that is right
    counts: np.ndarray  # the sum of the weights

    @property
    def error(self) -> float:
        """The expected calibration error: the mean gap between score and share. 0 without data."""
        gaps = np.nansum(self.counts * np.abs(self.scores - self.right))
        return float(gaps / self.counts.sum()) if self.counts.any() else 0.0


def reliability(scores: Any, right: Any, weights: Any = None, bins: int = 10) -> Reliability:
    scores, right, weights = _checked(scores, right, weights)
    own = np.minimum(scores * bins, bins - 1).astype(np.int64)
    counts = np.bincount(own, weights, bins)
    sums = (np.bincount(own, weights * column, bins) for column in (scores, right))
    mean_score, share = (total / np.where(counts > 0, counts, np.nan) for total in sums)
    return Reliability(mean_score, share, counts)


def fit(scores: Any, right: Any, weights: Any = None) -> list[tuple[float, float]]:
    """The value for ``postproc.calibration`` under which a score is the share that is right.

    A smooth curve of two parameters is fitted first. The points then leave it as far as there is
    data to say so. Without data there are no points, which changes no score.
    """
    scores, right, weights = _checked(scores, right, weights)
    if len(scores) == 0:
        return []
    slope, shift = _smooth_fit(_logit(scores), right, weights)
    old = np.append(_sigmoid((_logit(_LEVELS) - shift) / slope), [0, 1])
    old = _spaced(old.clip(scores.min(), scores.max()))
    smooth = _sigmoid(slope * _logit(old) + shift)
    new = _rising(old, _least_squares(old, smooth, scores, right, weights))
    return [(float(a), round(float(b), _DIGITS + 2)) for a, b in zip(old, new)]


def _checked(scores: Any, right: Any, weights: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    scores, right = np.asarray(scores, np.float64), np.asarray(right, np.float64)
    weights = np.ones_like(scores) if weights is None else np.asarray(weights, np.float64)
    if not (scores.ndim == 1 and scores.shape == right.shape == weights.shape):
        raise InputError('calibration needs one score, verdict and weight for each detection')
    if not (np.isfinite(scores + weights) & (weights >= 0) & (right >= 0) & (right <= 1)).all():
        raise InputError('calibration needs finite scores, verdicts in 0..1 and weights from 0 up')
    counted = weights > 0
    return scores[counted].clip(0, 1), right[counted], weights[counted]


def _logit(shares: np.ndarray) -> np.ndarray:
    shares = shares.clip(1e-6, 1 - 1e-6)
    return np.log(shares / (1 - shares))


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(logits / 2)


def _smooth_fit(logits: np.ndarray, right: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """Platt's sigmoid(slope * logit + shift), drawn a little to the map that changes nothing."""
    inputs, unchanged = np.stack((logits, np.ones_like(logits))), np.array([1.0, 0.0])

    def loss(line: np.ndarray) -> float:
        fitted = line @ inputs
        misfit = weights @ (np.logaddexp(0, fitted) - right * fitted)
        return float(misfit + 0.5 * np.sum((line - unchanged) ** 2))

    line = unchanged
    for _ in range(50):
        shares = _sigmoid(line @ inputs)
        gradient = inputs @ (weights * (shares - right)) + line - unchanged
        curvature = (inputs * (weights * shares * (1 - shares))) @ inputs.T + np.eye(2)
        step, before = np.linalg.lstsq(curvature, gradient, rcond=None)[0], loss(line)
        while np.abs(step).max() > 1e-4 and loss(line - step) > before:
            step = step / 2
        line = line - step
        if np.abs(step).max() <= 1e-4:
            break
    slope = max(line[0], 0.1)  # scores that say nothing, or the opposite, still keep their order
    return slope, line[1] + (line[0] - slope) * np.average(logits, weights=weights)


def _spaced(old: np.ndarray) -> np.ndarray:
    """Short, distinct numbers above 0: a score of 0 stays 0."""
    return np.unique(np.maximum(old.round(_DIGITS), 10.0**-_DIGITS))


def _least_squares(
    old: np.ndarray, prior: np.ndarray, scores: np.ndarray, right: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """The heights at ``old`` of the straight lines that fit best, drawn towards ``prior``."""
    shares = np.stack([np.interp(scores, old, point) for point in np.eye(len(old))])
    weighted = shares * weights
    return np.linalg.solve(
        weighted @ shares.T + _TRUST_IN_SMOOTH * np.eye(len(old)),
        weighted @ right + _TRUST_IN_SMOOTH * prior,
    )


def _rising(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Heights near ``new`` that rise at the least slope or more, from (0, 0) up to (1, 1)."""
    spare = (new - _LEAST_SLOPE * old).clip(0, 1 - _LEAST_SLOPE)
    raised, lowered = np.maximum.accumulate(spare), np.minimum.accumulate(spare[::-1])[::-1]
    return _LEAST_SLOPE * old + (raised + lowered) / 2
