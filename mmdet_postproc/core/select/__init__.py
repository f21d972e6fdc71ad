"""Choosing candidates from a head's output maps: activate -> ``score_thr`` -> ``nms_pre``.

``scan`` finds a slight superset without activating every logit, and ``trim`` cuts it exactly.
The scan exists twice, in numba for the CPU and in torch for every other device.
"""

from __future__ import annotations

from typing import Iterable

from ..options.settings import Fusion, Selection
from .activation import with_scores
from .device import scan_on_device
from .exact import trim
from .host import scan_on_host
from .outputs import CPU, Field, Outputs, upload
from .rule import scan_rule
from .selected import Selected

__all__ = ['CPU', 'Field', 'Outputs', 'Selected', 'scan', 'trim', 'upload']


def scan(outputs: Outputs, selection: Selection, fusion: Fusion, images: int) -> Iterable[Selected]:
    """What may be selected in each of the first ``images`` images, in no particular order."""
    has_factor = outputs.factor is not None
    rule = scan_rule(selection, fusion, has_factor, outputs.activation != 'sigmoid')
    if outputs.activation not in ('sigmoid', 'none'):
        outputs = with_scores(outputs, rule.cls_floor)
    uses_fused = 'fused' in (selection.threshold_on, selection.topk_on)
    if rule.activated and uses_fused and not outputs.scores_lie_in_unit_range():
        # Nothing then bounds the fused score, as with a user's function: `trim` does it all.
        rule = scan_rule(selection, Fusion(exponents=None), has_factor, True)
    if outputs.cls.levels[0].device == CPU:
        return scan_on_host(outputs, rule, images)
    return scan_on_device(outputs, rule, selection.inclusive, images)
