"""Choosing candidates from a head's output maps: activate -> ``score_thr`` -> ``nms_pre``.

A scan finds a slight superset without activating every logit, and ``settle`` trims it exactly.
The scan exists twice, in numba for the CPU and in torch for every other device.
"""

from __future__ import annotations

from typing import Iterable, Iterator, NamedTuple

import numpy as np

from ..options.settings import Fusion, Selection
from .activation import activate, class_scores, with_scores
from .device import scan_on_device
from .host import scan_on_host
from .outputs import CPU, Field, Outputs, Survivors
from .rule import scan_rule
from .settle import settle

__all__ = ['CPU', 'Field', 'Outputs', 'Scored', 'class_scores', 'scan', 'settle']


class Scored(NamedTuple):
    """``Survivors`` with scores."""

    places: np.ndarray
    scores: np.ndarray
    factors: np.ndarray | None
    preds: np.ndarray


def scan(outputs: Outputs, selection: Selection, fusion: Fusion, images: int) -> Iterator[Scored]:
    """The survivors of each of the first ``images`` images of the batch."""
    has_factor = outputs.factor is not None
    rule = scan_rule(selection, fusion, has_factor, outputs.activation != 'sigmoid')
    if outputs.activation not in ('sigmoid', 'none'):
        outputs = with_scores(outputs, rule.cls_floor)
    uses_fused = 'fused' in (selection.threshold_on, selection.topk_on)
    if rule.activated and uses_fused and not outputs.scores_lie_in_unit_range():
        # Nothing then bounds the fused score, as with a user's function: `settle` does it all.
        rule = scan_rule(selection, Fusion(exponents=None), has_factor, True)
    batch: Iterable[Survivors]
    if outputs.cls.levels[0].device == CPU:
        batch = scan_on_host(outputs, rule, images)
    else:
        batch = scan_on_device(outputs, rule, selection.inclusive, images)
    for survivors in batch:
        scores, factors = activate(survivors, rule.activated)
        yield Scored(survivors.places, scores, factors if has_factor else None, survivors.preds)
