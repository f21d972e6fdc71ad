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

    def apply(self, instances: Instances, context: Context) -> Instances:
        return strongest(instances, self.count)

    def apply_tensors(self, instances: Instances, context: TensorContext) -> Instances:
        from ..tensor_ops.rows import best_in_order, dropped, is_finite, take_instances

        ranked = _ranking_scores(instances)
        rows = best_in_order(dropped(ranked, is_finite(ranked)), self.count)
        return take_instances(instances, rows)


def strongest(instances: Instances, count: int) -> Instances:
    """The ``count`` candidates with the highest score * factor, in their original order."""
    if not 0 < count < len(instances):
        return instances[:count]
    ranked = _ranking_scores(instances)
    ranked = np.where(np.isfinite(ranked), ranked, -np.inf)
    kth = np.partition(ranked, -count)[-count]
    above, tied = np.flatnonzero(ranked > kth), np.flatnonzero(ranked == kth)
    return instances[np.sort(np.concatenate((above, tied[: count - len(above)])))]


def _ranking_scores(instances: Instances) -> np.ndarray:
    return instances.scores if instances.factors is None else instances.scores * instances.factors
