"""Trying a smaller ``nms_pre`` first, where lower-scored candidates cannot change the result."""

from __future__ import annotations

import functools

import numpy as np

from ..config.traits import UNLIMITED
from ..instances import Instances
from ..options import Options, Selection
from .selected import Selected

#: Suppression seldom needs more than this many candidates per detection, or this many in total.
_CANDIDATES_PER_DETECTION, _MIN_CANDIDATES = 12, 1000
_GROWTH = 8


@functools.lru_cache(maxsize=256)
def attempts(options: Options, max_attempts: int) -> tuple[Selection, ...]:
    """Selections to try in turn, with a growing ``nms_pre``. The last is the configured one."""
    selection, stages = options.selection, options.stages
    limits, exponents = stages.limits, stages.fusion.exponents
    # A lower-scored box must never change a higher-scored one, and the scan must rank in the order
    # of the final score.
    ranks_by_class_score = exponents is not None and exponents[1] == 0
    if any(stage.uses_lower_scored_boxes for stage in stages):
        return (selection,)
    if not (ranks_by_class_score and selection.topk_scope == 'level'):
        return (selection,)
    size = limits.max_per_img + 1
    if stages.suppression is not None or limits.indexes_by_label:
        size = max(_CANDIDATES_PER_DETECTION * size, _MIN_CANDIDATES)
    sizes = (size * _GROWTH**step for step in range(max_attempts - 1))
    smaller = (size for size in sizes if 2 * size < min(selection.nms_pre, UNLIMITED // 2))
    return (*(selection._replace(nms_pre=size) for size in smaller), selection)


def is_final(kept: Instances, selected: Selected, tried: Selection, options: Options) -> bool:
    """Whether the configured selection would give the same detections as ``tried`` did."""
    size, stages = tried.nms_pre, options.stages
    if size == options.selection.nms_pre or len(selected.scores) < size:
        return True
    levels = selected.levels  # ascending, with descending scores within each level
    starts = levels.searchsorted(np.arange(levels[-1] + 2))
    lowest_scores = selected.scores[starts[1:][starts[1:] - starts[:-1] >= size] - 1]
    if len(lowest_scores) == 0:
        return True
    if selected.factors is not None and stages.max_candidates is not None:
        return False  # it ranks by score * factor, so a lower class score may displace others
    bound = stages.fusion.fuse(lowest_scores, None)
    if stages.calibration is not None:
        bound = stages.calibration.score_map(bound)
    bound = bound.max()
    if len(kept.scores) == stages.limits.max_per_img > 0:
        return bool(kept.scores[-1] > bound >= 0)
    return bool(0 <= bound < stages.limits.conf_thr.min())
