"""``postproc.max_candidates``: a bound on the candidates of an image, for the slower stages."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping, Sequence

import numpy as np

from ..config import values
from ..config.traits import UNLIMITED
from ..instances import Instances
from .base import Context, Stage, StageConfig, TensorContext


@dataclass(frozen=True, eq=False)
class MaxCandidates(Stage):
    """Keeps the ``count`` candidates with the highest score * factor, in their order.

    The fusion makes no difference, so that the tuner can try every fusion on the same candidates.
    """

    count: int

    keys = ('max_candidates',)

    @classmethod
    def parse(cls, config: StageConfig) -> MaxCandidates | None:
        count = values.count(*config.option('max_candidates'))
        return None if count == UNLIMITED else cls(count)

    def describe(self, names: Sequence[str]) -> dict[str, str]:
        return {'max_candidates': str(self.count)}

    def summary(self, names: Mapping[int, str]) -> dict[str, str]:
        return {'max_candidates': f'only the best {self.count:,} candidates of an image'}

    def apply(self, found: Instances, context: Context) -> Instances:
        return strongest(found, self.count)

    def apply_tensors(self, found: Instances, context: TensorContext) -> Instances:
        from ..tensor_ops.rows import best_in_order, dropped, is_finite, take_instances

        strength = _strength(found)
        rows = best_in_order(dropped(strength, is_finite(strength)), self.count)
        return take_instances(found, rows)


def strongest(found: Instances, count: int) -> Instances:
    """What ``MaxCandidates(count)`` keeps."""
    if not 0 < count < len(found):
        return found[:count]
    strength = _strength(found)
    strength = np.where(np.isfinite(strength), strength, -np.inf)
    least = np.partition(strength, -count)[-count]
    above, tied = np.flatnonzero(strength > least), np.flatnonzero(strength == least)
    return found[np.sort(np.concatenate((above, tied[: count - len(above)])))]


def _strength(found: Instances) -> np.ndarray:
    return found.scores if found.factors is None else found.scores * found.factors
