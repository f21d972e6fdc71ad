"""Heads whose own code chooses the candidates, or skips the plugin altogether."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterator

import numpy as np

from ..core.candidates import Candidates
from ..core.fuse import fuse
from ..core.options import Options
from ..core.options.settings import UNLIMITED
from ..core.select.settle import passes
from ..errors import OptionError
from . import context

_REMEDY = 'Move its decoding into postproc_decode, or let its override call super()'


def finish_selection(head: Any, candidates: Candidates, options: Options) -> np.ndarray:
    """The rows to keep of candidates that the head chose itself, in the stock head's way.

    An option of the selection can be honoured now only if it would have chosen fewer of them.
    """
    selection, fusion, traits = options.selection, options.stages.fusion, head.postproc_traits()
    asked = {name[len('postproc.') :] for name in options.beyond_stock}
    fused_differs = fusion.exponents != (1, 0)
    narrows = selection.threshold_on == 'fused' and (fusion.exponents or (0,))[0] >= 1
    impossible = {
        'threshold_on': selection.threshold_on != traits.threshold_on and not narrows,
        'topk_on': selection.topk_on != traits.topk_on
        and fused_differs
        and selection.nms_pre != UNLIMITED,
        'multi_label': selection.multi_label != traits.multi_label,
        'extra_fields': bool(options.extra_fields),
    }
    for name in asked:
        if impossible.get(name):
            raise OptionError(
                f'test_cfg.postproc.{name} cannot be applied: {type(head).__name__} chooses its '
                f'candidates in code of its own. {_REMEDY}'
            )
    if 'threshold_on' in asked and narrows:
        fused = fuse(candidates.scores, candidates.factors, fusion)
        return np.flatnonzero(passes(fused, selection.score_thr, selection.inclusive))
    return np.arange(len(candidates.scores))


@contextmanager
def must_reach_plugin(head: Any) -> Iterator[list[int]]:
    """Refuse detections that the head made without the plugin, if that left options out.

    The caller appends the number of each image's detections to the list.
    """
    counts: list[int] = []
    with context.recording() as records:
        yield counts
    if any(counts) and not records:
        ignored = head.postproc_options().beyond_stock
        if ignored:
            raise OptionError(
                f'{type(head).__name__} made its detections without reaching the plugin, so '
                f'{", ".join(ignored)} in test_cfg had no effect. {_REMEDY}'
            )
