"""Choosing candidates from a head's output maps: activate -> ``score_thr`` -> ``nms_pre``.

A scan finds a slight superset without activating every logit, and ``settle`` trims it exactly.
The scan exists twice, in numba for the CPU and in torch for every other device.
"""

from __future__ import annotations

from typing import Iterable

from ..options.settings import Fusion, Selection
from .device import scan_on_device
from .host import scan_on_host
from .outputs import Field, Outputs, Survivors
from .rule import scan_rule
from .settle import activate, settle

__all__ = ['Field', 'Outputs', 'Survivors', 'activate', 'scan', 'settle']


def scan(
    outputs: Outputs, selection: Selection, fusion: Fusion, images: int
) -> Iterable[Survivors]:
    """The survivors of each of the first ``images`` images of the batch."""
    rule = scan_rule(selection, fusion, outputs.factor is not None, outputs.activated)
    if outputs.cls.levels[0].device.type == 'cpu':
        return scan_on_host(outputs, rule, images)
    return scan_on_device(outputs, rule, selection.inclusive, images)
