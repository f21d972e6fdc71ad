"""Choosing candidates from a head's output maps: activate -> ``score_thr`` -> ``nms_pre``.

A ``Scanner`` finds a slight superset without activating every logit, and ``trim`` cuts it exactly.
The scan exists twice, in numba for the CPU and in torch for every other device.
"""

from __future__ import annotations

import functools
from typing import Iterable

from ..kernels.logit_thresholds import Rule
from ..options import Selection
from ..stages.fusion import Fusion
from .activation import with_scores
from .delivery import Rows, deliver, upload_all
from .device import DeviceScan
from .exact import trim
from .fallback import or_on_host
from .host import scan_on_host
from .outputs import CPU, Field, Outputs, upload
from .rule import scan_rule
from .selected import Selected

__all__ = [
    'CPU',
    'Field',
    'Outputs',
    'Rows',
    'Scanner',
    'Selected',
    'deliver',
    'trim',
    'upload',
    'upload_all',
]


class Scanner:
    """Scans one batch, under one selection or several. A device reads its maps once for all."""

    def __init__(self, outputs: Outputs, images: int) -> None:
        self.outputs, self.images = outputs, images
        self._passes: dict[tuple, DeviceScan] = {}

    def scan(self, selection: Selection, fusion: Fusion) -> Iterable[Selected]:
        """What may be selected in each image, in no particular order."""
        if self.outputs.cls.levels[0].device == CPU:
            return self._on_host(self.outputs, selection, fusion)
        self.outputs.check(self.images)

        def from_copies() -> Iterable[Selected]:
            return self._on_host(self.outputs.mapped(lambda maps: maps.cpu()), selection, fusion)

        if not self.images or not any(level.numel() for level in self.outputs.cls.levels):
            return from_copies()
        on_device = functools.partial(self._on_device, selection, fusion)
        return or_on_host(self.outputs.cls.levels[0].device, on_device, from_copies)

    def _rules(self, selection: Selection, fusion: Fusion) -> tuple[Rule, Rule | None]:
        """The rule; and if it needs scores from 0 to 1 that may stray, the one to use then."""
        has_factor = self.outputs.factor is not None
        rule = scan_rule(selection, fusion, has_factor, self.outputs.activation != 'sigmoid')
        if not (rule.activated and 'fused' in (selection.threshold_on, selection.topk_on)):
            return rule, None
        # Nothing then bounds the fused score, as with a user's function: `trim` does it all.
        return rule, scan_rule(selection, Fusion(exponents=None), has_factor, True)

    def _on_host(
        self, outputs: Outputs, selection: Selection, fusion: Fusion
    ) -> Iterable[Selected]:
        rule, if_astray = self._rules(selection, fusion)
        if outputs.activation not in ('sigmoid', 'none'):
            outputs = with_scores(outputs, rule.cls_floor)
        if if_astray and not outputs.scores_lie_in_unit_range():
            rule = if_astray
        return scan_on_host(outputs, rule, self.images)

    def _on_device(self, selection: Selection, fusion: Fusion) -> Iterable[Selected]:
        def first_pass(rule: Rule, check_range: bool) -> DeviceScan:
            how = selection.inclusive, self.images, check_range
            key = (*rule[:5], *how)  # the floors and the exponents
            if key not in self._passes:
                self._passes[key] = DeviceScan(self.outputs, rule, *how)
            return self._passes[key]

        rule, if_astray = self._rules(selection, fusion)
        found = first_pass(rule, if_astray is not None)
        if if_astray and not found.lies_in_unit_range:
            return first_pass(if_astray, False).selected(if_astray)
        return found.selected(rule)
