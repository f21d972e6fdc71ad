"""Trying the best few candidates first, where the others can only come out behind them."""

from __future__ import annotations

import functools

import numpy as np

from ..config.traits import UNLIMITED
from ..instances import Instances
from ..options import Options, Selection
from .selected import Selected

#: Suppression seldom takes more candidates than this for each detection, or the floor in all.
_FOR_EACH, _AT_LEAST = 12, 1000
_GROWTH = 8


@functools.lru_cache(maxsize=256)
def attempts(options: Options, most: int) -> tuple[Selection, ...]:
    """Up to ``most`` selections to try in turn, ever wider. The last is the options' own."""
    selection, stages = options.selection, options.stages
    limits, exponents = stages.limits, stages.fusion.exponents
    # A weaker box must never change a stronger one, and the scan must rank by the final score.
    ranks_by_class_score = exponents is not None and exponents[1] == 0
    if any(stage.uses_weaker_boxes for stage in stages):
        return (selection,)
    if not (ranks_by_class_score and selection.topk_scope == 'level'):
        return (selection,)
    size = limits.max_per_img + 1
    if stages.suppression is not None or limits.indexes_by_label:
        size = max(_FOR_EACH * size, _AT_LEAST)
    sizes = (size * _GROWTH**step for step in range(most - 1))
    shorter = (size for size in sizes if 2 * size < min(selection.nms_pre, UNLIMITED // 2))
    return (*(selection._replace(nms_pre=size) for size in shorter), selection)


def is_final(kept: Instances, selected: Selected, tried: Selection, options: Options) -> bool:
    """Whether the options' own selection would give the same detections as the one ``tried``."""
    size, stages = tried.nms_pre, options.stages
    if size == options.selection.nms_pre or len(selected.scores) < size:
        return True
    levels = selected.levels  # they rise, and the scores of each fall
    starts = levels.searchsorted(np.arange(levels[-1] + 2))
    weakest = selected.scores[starts[1:][starts[1:] - starts[:-1] >= size] - 1]
    if len(weakest) == 0:
        return True
    if selected.factors is not None and stages.max_candidates is not None:
        return False  # that limit ranks by score * factor, so a weaker score may push others out
    bound = stages.fusion.fuse(weakest, None)
    if stages.calibration is not None:
        bound = stages.calibration.score_map(bound)
    bound = bound.max()
    if len(kept.scores) == stages.limits.max_per_img > 0:
        return bool(kept.scores[-1] > bound >= 0)
    return bool(0 <= bound < stages.limits.conf_thr.min())
