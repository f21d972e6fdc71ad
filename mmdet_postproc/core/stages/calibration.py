"""``postproc.calibration``: a strictly increasing map of the final scores."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from ..config import values
from ..instances import Instances
from .base import Context, Stage, StageConfig, TensorContext, UnderTTA

_BITS_OF_TWO = int(np.float32(2).view(np.int32))


class ScoreMap:
    """A piecewise linear function through increasing points (score, new score).

    It starts at (0, 0) and ends at (1, 1), unless a point overrides those, and has a slope of 1
    outside 0..1. Unlike a sigmoid, it never saturates so far that float32 loses the order.
    """

    def __init__(self, points: Sequence[Sequence[float]]) -> None:
        corners = {0.0: 0.0, 1.0: 1.0, **{float(old): float(new) for old, new in points}}
        #: float64, both ends included.
        self.old, self.new = np.array(sorted(corners.items())).T.copy()

    def __call__(self, scores: ArrayLike) -> np.ndarray:
        """The new scores, as float32."""
        scores = np.asarray(scores, np.float64)
        beyond = scores - np.minimum(np.maximum(scores, 0), 1)
        return (np.interp(scores, self.old, self.new) + beyond).astype(np.float32)

    def old_thresholds(self, thresholds: np.ndarray) -> np.ndarray:
        """For each float32 threshold up to 1, the smallest float32 score that maps to at least it.

        A closed-form inverse would have rounding errors, so this bisects on the floats' bits.
        """

        def as_float(steps: np.ndarray) -> np.ndarray:
            size = np.abs(steps).astype(np.int32).view(np.float32)
            return np.where(steps < 0, -size, size)

        high = np.full(np.shape(thresholds), _BITS_OF_TWO, np.int64)
        low = -high
        while (high - low > 1).any():
            middle = (low + high) // 2
            reaches = self(as_float(middle)) >= thresholds
            low, high = np.where(reaches, low, middle), np.where(reaches, middle, high)
        return np.where(np.isfinite(thresholds), as_float(high), thresholds)

    def __str__(self) -> str:
        return ', '.join(f'{old:g} -> {new:g}' for old, new in zip(self.old, self.new))


@dataclass(frozen=True, eq=False)
class Calibration(Stage):
    """Maps each score, which changes no ranking."""

    score_map: ScoreMap

    keys = ('calibration',)
    under_tta = UnderTTA.MERGED

    @classmethod
    def parse(cls, config: StageConfig) -> Calibration | None:
        score_map = parse_score_map(*config.option('calibration'))
        return None if score_map is None else cls(score_map)

    def describe(self, names: Sequence[str]) -> dict[str, str]:
        return {'calibration': str(self.score_map)}

    def summary(self, names: Mapping[int, str]) -> dict[str, str]:
        return {'calibration': f'a calibration of {len(self.score_map.old) - 2} points'}

    def lost_in_stock_tta(self, merge_decays: bool) -> list[str]:
        return ['calibration'] if merge_decays else []

    def apply(self, instances: Instances, context: Context) -> Instances:
        return instances.replace(scores=self.score_map(instances.scores))

    def apply_tensors(self, instances: Instances, context: TensorContext) -> Instances:
        """Interpolate on each score's segment. The first and last segments are unbounded."""
        import torch

        from ..tensor_ops.rows import for_class, with_padding_row

        points, scores = (self.score_map.old, self.score_map.new), instances.scores
        slopes = np.concatenate(([1], np.diff(points[1]) / np.diff(points[0]), [1]))
        old, new = (np.concatenate((ends[:1], ends)) for ends in points)
        is_past = with_padding_row(scores)[:, None] > torch.tensor(points[0]).float()
        segment = is_past.long().sum(1)[:-1]
        rise = (scores - for_class(old, segment)) * for_class(slopes, segment)
        return instances.replace(scores=for_class(new, segment) + rise)


def parse_score_map(key: str, value: object) -> ScoreMap | None:
    """Check a list of points (score, new score). None or no points give None."""
    if value is None or (values.is_sequence(value) and len(value) == 0):
        return None
    if not (values.is_sequence(value) and all(map(_is_pair, value))):
        values.refuse(key, value, 'give a list of points (score, new score), such as [(0.2, 0.5)]')
    points = np.array([[values.fraction(key, item) for item in pair] for pair in value])
    result = ScoreMap(points.tolist())
    if (np.diff(points[:, 0]) <= 0).any() or (np.diff(result.new.astype(np.float32)) <= 0).any():
        allowed = 'both numbers must rise from point to point, between (0, 0) and (1, 1)'
        values.refuse(key, value, allowed)
    return result


def _is_pair(value: object) -> bool:
    return values.is_sequence(value) and len(value) == 2
