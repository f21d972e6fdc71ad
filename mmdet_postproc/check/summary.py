"""The active post-processing settings, as text."""

from __future__ import annotations

from typing import Iterator, Sequence

from ..core.config.describe import format_value
from ..core.config.traits import UNLIMITED
from ..core.options import Selection
from ..heads.capture import CapturedImage
from ..runtime.names import listed

_SCOPES = {
    'level': 'candidates of each level',
    'image': 'candidates of the image',
    'priors': 'priors of each level',
}


def describe(image: CapturedImage, names: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield (setting, value) pairs. ``names`` is empty if the class names are unknown."""
    options = image.options
    if names:
        yield 'classes', listed(names)
    if image.selected_by_plugin:
        yield from _selection(options.selection)
    else:
        yield 'selection', "the head's own code, at its own speed; see postproc_decode"
    yield from options.stages.describe(names).items()
    yield 'extra_fields', ', '.join(options.extra_fields) or 'none'


def _selection(selection: Selection) -> Iterator[tuple[str, str]]:
    yield 'multi_label', str(selection.multi_label)
    if selection.factor_thr is not None:
        yield 'factor', f'>= {selection.factor_thr:g}'
    sign = '>=' if selection.inclusive else '>'
    threshold = f'{sign} {selection.score_thr:g}, threshold_on={selection.threshold_on}'
    yield 'score_thr', 'none' if selection.score_thr == -1 else threshold
    ranking = f' {_SCOPES[selection.topk_scope]}, topk_on={selection.topk_on}'
    is_limited = selection.nms_pre != UNLIMITED
    yield 'nms_pre', format_value(selection.nms_pre) + (ranking if is_limited else '')
