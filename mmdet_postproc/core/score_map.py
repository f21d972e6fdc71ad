"""The map that ``postproc.calibration`` describes."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

_BITS_OF_TWO = int(np.float32(2).view(np.int32))


class ScoreMap:
    """Straight lines through rising points (score, new score).

    They start at (0, 0) and end at (1, 1), unless a point says otherwise, and go on outside 0..1
    at a slope of 1. Unlike a sigmoid, they never flatten so far that float32 loses the order.
    """

    def __init__(self, points: Sequence[Sequence[float]]) -> None:
        corners = {0.0: 0.0, 1.0: 1.0, **{float(old): float(new) for old, new in points}}
        #: float64, both ends included.
        self.old, self.new = np.array(sorted(corners.items())).T.copy()

    def __call__(self, scores: Any) -> np.ndarray:
        """The new scores, as float32."""
        scores = np.asarray(scores, np.float64)
        beyond = scores - np.minimum(np.maximum(scores, 0), 1)
        return (np.interp(scores, self.old, self.new) + beyond).astype(np.float32)

    def old_thresholds(self, thresholds: np.ndarray) -> np.ndarray:
        """For each float32 threshold up to 1, the least float32 score that is mapped to reach it.

        An inverse by formula would be off by a rounding, so this bisects on the floats' bits.
        """

        def as_float(steps: np.ndarray) -> np.ndarray:
            size = np.abs(steps).astype(np.int32).view(np.float32)
            return np.where(steps < 0, -size, size)

        enough = np.full(np.shape(thresholds), _BITS_OF_TWO, np.int64)
        too_low = -enough
        while (enough - too_low > 1).any():
            middle = (too_low + enough) // 2
            reaches = self(as_float(middle)) >= thresholds
            too_low, enough = np.where(reaches, too_low, middle), np.where(reaches, middle, enough)
        return np.where(np.isfinite(thresholds), as_float(enough), thresholds)

    def __str__(self) -> str:
        return ', '.join(f'{old:g} -> {new:g}' for old, new in zip(self.old, self.new))
