"""Converting score thresholds to logit thresholds, so that the scan can skip the sigmoid.

A sigmoid is monotonic, and cls^a * factor^b exceeds neither cls^a nor factor^b while both lie in
0..1, so a threshold on either score gives a lower bound on the logits.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .jit import leaf

_UNDERFLOW_LOGIT = -89.0  # from here down a float32 sigmoid is exactly 0
TINY = 1e-30  # below this float32 scores lose precision, so the margins do not hold


class Rule(NamedTuple):
    """The thresholds and the top-k that a scan applies.

    The three ``*_floor`` fields are score thresholds, negative where there is none. The fused score
    is cls^a * factor^b.
    """

    cls_thr: float
    factor_thr: float
    fused_thr: float
    a: float
    b: float
    limit: int  # the k of the top-k
    rank_fused: bool  # rank by the fused score instead of the class score
    rank_priors: bool  # rank each prior once, by its best class
    all_classes: bool  # with rank_priors: keep every class of a selected prior
    activated: bool  # the maps hold scores, not logits


@leaf
def activated(value: float, rule: Rule) -> float:
    """The score of a raw value from the maps."""
    return np.float64(value) if rule.activated else 1.0 / (1.0 + np.exp(-np.float64(value)))


@leaf
def fused_score(value: float, factor: float, rule: Rule) -> float:
    """cls^a * factor^b, from the raw class value and the raw factor."""
    score = activated(value, rule)
    factor_score = activated(factor, rule) if rule.b else 1.0
    if rule.a == rule.b:
        product = score * factor_score
        return product if rule.a == 1 else np.sqrt(product) if rule.a == 0.5 else product**rule.a
    return score**rule.a * factor_score**rule.b


@leaf
def logit_threshold(score: float, exponent: float, rule: Rule, margin: float) -> float:
    """The raw value whose score, raised to ``exponent``, is ``score * margin``."""
    if score < 0 or exponent == 0:
        return -np.inf
    root = (score * margin) ** (1.0 / exponent)
    if rule.activated:
        return root if root >= TINY else -np.inf if margin < 1 else TINY
    if root < TINY:
        return _UNDERFLOW_LOGIT if margin < 1 else np.log(TINY)
    return np.log(root / (1 - root)) if root < 1 else np.inf


@leaf
def rounding_margin(rule: Rule) -> float:
    """A factor just below 1 that lowers a threshold by more than any rounding error."""
    return 1 - 2e-6 * max(1.0, min(rule.a + rule.b, 1e5))


@leaf
def scan_thresholds(rule: Rule, cutoff: float, margin: float) -> tuple[float, float, float]:
    """Thresholds on the raw class value, the raw factor and the fused score.

    ``cutoff`` is the running top-k threshold on the ranked score, or negative if there is none.
    """
    cls = max(rule.cls_thr, -1.0 if rule.rank_fused else cutoff)
    fused = max(rule.fused_thr, cutoff if rule.rank_fused else -1.0)
    return (
        max(logit_threshold(cls, 1.0, rule, margin), logit_threshold(fused, rule.a, rule, margin)),
        max(
            logit_threshold(rule.factor_thr, 1.0, rule, margin),
            logit_threshold(fused, rule.b, rule, margin),
        ),
        fused * margin if fused > TINY else -1.0,
    )
