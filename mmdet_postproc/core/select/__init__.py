"""Selecting candidates from a head's output maps: activation, ``score_thr`` and ``nms_pre``.

A ``Scanner`` finds a slight superset without activating every logit, and ``trim`` reduces it to the
exact selection. The scan has two implementations: numba for the CPU, and torch for other devices.
"""

from __future__ import annotations

import functools
from typing import Iterable

from ..kernels.logit_thresholds import Rule
from ..options import Selection
from ..stages.fusion import Fusion
from .activation import activate_outputs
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
    """Scans one batch, for one selection or several. On a device they share the first pass.

    Args:
        outputs: The head's output maps.
        images: The number of images to scan, from the start of the batch.
    """

    def __init__(self, outputs: Outputs, images: int) -> None:
        self.outputs, self.images = outputs, images
        self._passes: dict[tuple, DeviceScan] = {}

    def scan(self, selection: Selection, fusion: Fusion) -> Iterable[Selected]:
        """Find a superset of the selected candidates.

        Args:
            selection: The thresholds and the top-k.
            fusion: Defines the fused score, if ``selection`` tests or ranks it.

        Returns:
            For each image its candidates, unordered, to be passed to ``trim``.
        """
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
        """The scan rule, and its replacement for scores outside 0..1 if it assumes that range."""
        has_factor = self.outputs.factor is not None
        rule = scan_rule(selection, fusion, has_factor, self.outputs.activation != 'sigmoid')
        if not (rule.activated and 'fused' in (selection.threshold_on, selection.topk_on)):
            return rule, None
        # Outside 0..1 the fused score has no bound, as with a registered fusion: `trim` filters it.
        return rule, scan_rule(selection, Fusion(exponents=None), has_factor, True)

    def _on_host(
        self, outputs: Outputs, selection: Selection, fusion: Fusion
    ) -> Iterable[Selected]:
        rule, unbounded_rule = self._rules(selection, fusion)
        if outputs.activation not in ('sigmoid', 'none'):
            outputs = activate_outputs(outputs, rule.cls_thr)
        if unbounded_rule and not outputs.scores_lie_in_unit_range():
            rule = unbounded_rule
        return scan_on_host(outputs, rule, self.images)

    def _on_device(self, selection: Selection, fusion: Fusion) -> Iterable[Selected]:
        def first_pass(rule: Rule, check_range: bool) -> DeviceScan:
            settings = selection.inclusive, self.images, check_range
            key = (*rule[:5], *settings)  # the thresholds and the exponents
            if key not in self._passes:
                self._passes[key] = DeviceScan(self.outputs, rule, *settings)
            return self._passes[key]

        rule, unbounded_rule = self._rules(selection, fusion)
        device_scan = first_pass(rule, unbounded_rule is not None)
        if unbounded_rule and not device_scan.lies_in_unit_range:
            return first_pass(unbounded_rule, False).selected(unbounded_rule)
        return device_scan.selected(rule)
