"""``postproc.fusion``: one score from the class score and the centerness, IoU or objectness."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Callable, Mapping, Sequence, TypeVar

import numpy as np

from ...errors import InputError
from ..config import values
from ..config.values import refuse
from ..instances import Instances
from ..registry import BUILT_IN_FUSIONS, FUSIONS
from .base import Context, Stage, StageConfig, TensorContext

if TYPE_CHECKING:
    from torch import Tensor

Scores = TypeVar('Scores', np.ndarray, 'Tensor')


@dataclass(frozen=True)
class Fusion(Stage):
    """Replaces each score by cls^a * factor^b, or by what a registered function gives."""

    name: str = 'none'
    #: (a, b), or None for a registered function.
    exponents: tuple[float, float] | None = (1.0, 0.0)
    function: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None

    keys = ('fusion', 'exponents')

    @classmethod
    def parse(cls, config: StageConfig) -> Fusion:
        head = config.head
        has_nothing_to_fuse = head.has_factor is False and 'fusion' not in head.declared
        key, name = config.option('fusion', 'none' if has_nothing_to_fuse else head.fusion)
        values.choice(key, name, [*BUILT_IN_FUSIONS, *FUSIONS])
        exponents = _parse_exponents(config, name) or BUILT_IN_FUSIONS.get(name)
        if head.has_factor is False and (exponents is None or exponents[1]):
            refuse(
                key,
                name,
                'it needs a score factor (centerness, IoU or objectness), and this head has none. '
                "Use 'none', or 'power' with exponents (a, 0)",
            )
        return cls(name, exponents, FUSIONS.get(name))

    def describe(self, names: Sequence[str]) -> dict[str, str]:
        formula = ': cls^{:g} * factor^{:g}'.format(*self.exponents) if self.exponents else ''
        return {'fusion': self.name + formula}

    def summary(self, names: Mapping[int, str]) -> dict[str, str]:
        if self.exponents is None:
            return {'fusion': f'scores fused by {self.name}'}
        a, b = self.exponents
        return {'fusion': f'scores from cls^{a:g}' + (f' * factor^{b:g}' if b else '')}

    def settings(self) -> dict[str, str]:
        return {'fusion': repr(self.exponents or self.name)}

    def unexportable(self) -> str | None:
        return None if self.exponents else f'fusion={self.name!r} (a registered NumPy function)'

    def fuse(self, scores: np.ndarray, factors: np.ndarray | None) -> np.ndarray:
        """The fused (n,) float32 scores, from (n,) class scores and factors."""
        if factors is None and (self.exponents is None or self.exponents[1]):
            raise InputError(f'fusion {self.name!r} needs a score factor for each candidate')
        if self.exponents is not None:
            if self.exponents in ((1, 0), (1, 1)):
                return power_product(scores, factors, self.exponents)
            with np.errstate(invalid='ignore'):  # the root of a negative value is dropped later
                return power_product(scores, factors, self.exponents)
        assert self.function is not None
        assert factors is not None
        fused = np.array(self.function(scores.copy(), factors.copy()), np.float32)
        if fused.shape != scores.shape:
            raise InputError(
                f'fusion {self.name!r} must return one score for each of {len(scores)} candidates, '
                f'but returned the shape {fused.shape}'
            )
        return fused

    def apply(self, instances: Instances, context: Context) -> Instances:
        scores = self.fuse(instances.scores, instances.factors)
        return instances if scores is instances.scores else instances.replace(scores=scores)

    def apply_tensors(self, instances: Instances, context: TensorContext) -> Instances:
        assert self.exponents is not None
        return instances.replace(
            scores=power_product(instances.scores, instances.factors, self.exponents)
        )


def power_product(scores: Scores, factors: Scores | None, exponents: tuple[float, float]) -> Scores:
    """cls^a * factor^b on arrays or tensors, rounded as mmdet rounds its product and its sqrt."""
    a, b = exponents
    if b == 0:
        return scores if a == 1 else scores**a
    assert factors is not None
    if a == b:
        return scores * factors if a == 1 else (scores * factors) ** a
    return scores**a * factors**b


def _parse_exponents(config: StageConfig, name: str) -> tuple[float, float] | None:
    key, value = config.option('exponents')
    if value is None:
        return None
    if name != 'power':
        refuse(key, value, f"it needs fusion='power', not {name!r}")
    if not (values.is_sequence(value) and len(value) == 2):
        refuse(key, value, 'give two numbers (a, b), for cls^a * factor^b')
    a, b = (values.number(key, item, 0, 100) for item in value)
    if a == b == 0:
        refuse(key, value, 'at least one must be above 0')
    return a, b
