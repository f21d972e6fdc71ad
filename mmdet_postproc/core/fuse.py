"""Score fusion."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..errors import InputError
from .options.settings import Fusion


def power_product(scores: Any, factors: Any, exponents: tuple[float, float]) -> Any:
    """cls^a * factor^b on arrays or tensors, rounded as mmdet rounds its product and its sqrt."""
    a, b = exponents
    if b == 0:
        return scores if a == 1 else scores**a
    if a == b:
        return scores * factors if a == 1 else (scores * factors) ** a
    return scores**a * factors**b


def fuse(scores: np.ndarray, factors: np.ndarray | None, fusion: Fusion) -> np.ndarray:
    if factors is None and (fusion.exponents is None or fusion.exponents[1]):
        raise InputError(f'fusion {fusion.name!r} needs a score factor for each candidate')
    if fusion.exponents is not None:
        if fusion.exponents in ((1, 0), (1, 1)):
            return power_product(scores, factors, fusion.exponents)
        with np.errstate(invalid='ignore'):  # the root of a negative value is dropped later
            return power_product(scores, factors, fusion.exponents)
    assert fusion.function is not None
    assert factors is not None
    fused = np.array(fusion.function(scores.copy(), factors.copy()), np.float32)
    if fused.shape != scores.shape:
        raise InputError(
            f'fusion {fusion.name!r} must return one score for each of {len(scores)} candidates, '
            f'but returned the shape {fused.shape}'
        )
    return fused
