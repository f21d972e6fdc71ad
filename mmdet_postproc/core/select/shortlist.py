"""Trying the best few candidates first, where the others can only come out behind them."""

from __future__ import annotations

import functools

import numpy as np

from ..candidates import Detections
from ..fuse import fuse
from ..options.settings import UNLIMITED, Options, Selection, Stages
from .selected import Selected

#: Suppression seldom takes more candidates than this for each detection, or the floor in all.
_FOR_EACH, _AT_LEAST = 12, 1000
_GROWTH = 8


@functools.lru_cache(maxsize=256)
def attempts(options: Options, most: int) -> tuple[Selection, ...]:
    """Up to ``most`` selections to try in turn, ever wider. The last is the options' own."""
    selection, stages = options.selection, options.stages
    method, limits, exponents = stages.suppression, stages.limits, stages.fusion.exponents
    # A weaker box must never change a stronger one, and the scan must rank by the final score.
    is_one_way = method is None or method.type in ('nms', 'soft_nms', 'matrix_nms')
    is_one_way &= not stages.consensus and stages.voting is None
    is_one_way &= exponents is not None and exponents[1] == 0 and selection.topk_scope == 'level'
    size = limits.max_per_img + 1
    if method is not None or len(limits.max_per_class) or len(limits.conf_thr) > 1:
        size = max(_FOR_EACH * size, _AT_LEAST)
    sizes = [size * _GROWTH**step for step in range(most - 1)] if is_one_way else []
    shorter = (size for size in sizes if 2 * size < min(selection.nms_pre, UNLIMITED // 2))
    return (*(selection._replace(nms_pre=size) for size in shorter), selection)


def is_final(kept: Detections, selected: Selected, size: int, stages: Stages) -> bool:
    """Whether more than the best ``size`` of each level would have given the same detections."""
    if len(selected.scores) < size:
        return True
    levels = selected.levels  # they rise, and the scores of each fall
    starts = levels.searchsorted(np.arange(levels[-1] + 2))
    weakest = selected.scores[starts[1:][starts[1:] - starts[:-1] >= size] - 1]
    if len(weakest) == 0:
        return True
    if selected.factors is not None and stages.max_candidates != UNLIMITED:
        return False  # that limit ranks by score * factor, so a weaker score may push others out
    bound = fuse(weakest, None, stages.fusion)
    if stages.calibration is not None:
        bound = stages.calibration(bound)
    bound = bound.max()
    if len(kept.scores) == stages.limits.max_per_img > 0:
        return bool(kept.scores[-1] > bound >= 0)
    return bool(0 <= bound < stages.limits.conf_thr.min())
