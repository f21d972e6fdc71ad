"""Translating the selection options into the thresholds and the top-k of a scan."""

from __future__ import annotations

import functools

import numpy as np

from ..config.traits import UNLIMITED
from ..kernels.logit_thresholds import Rule
from ..options import Selection
from ..stages.fusion import Fusion


@functools.lru_cache(maxsize=256)
def scan_rule(selection: Selection, fusion: Fusion, has_factor: bool, activated: bool) -> Rule:
    """The tightest rule under which a scan still finds every selected candidate.

    Args:
        selection: The thresholds and the top-k.
        fusion: Defines the fused score.
        has_factor: Whether the maps contain the score factor.
        activated: Whether the maps hold scores instead of logits.
    """
    threshold = float(np.float32(selection.score_thr))  # as torch compares with a Python number
    if threshold == 0 and selection.inclusive:
        threshold = -1.0
    a, b = fusion.exponents or (1.0, 1.0)
    is_class_score = (a, b) == (1, 0)
    test_fused = selection.threshold_on == 'fused' and not is_class_score
    rank_fused = (
        selection.topk_on == 'fused' and not is_class_score and selection.nms_pre != UNLIMITED
    )
    limit = selection.nms_pre
    if (test_fused or rank_fused) and (fusion.exponents is None or (b and not has_factor)):
        # The scan cannot compute the fused score: the fusion is a registered function, or the
        # factor comes from decoding. So it applies no top-k, and at best bounds the score by cls^a.
        if test_fused:
            bounded = fusion.exponents is not None and a > 0 and threshold > 0
            threshold = 0.999 * threshold ** (1 / a) if bounded else -1.0
        test_fused, rank_fused, limit = False, False, UNLIMITED
    by_priors = selection.topk_scope == 'priors' and selection.multi_label and limit != UNLIMITED
    return Rule(
        cls_thr=-1.0 if test_fused else threshold,
        factor_thr=float(np.float32(selection.factor_thr or -1.0)),
        fused_thr=threshold if test_fused else -1.0,
        a=a,
        b=b,
        limit=limit,
        rank_fused=rank_fused,
        rank_priors=by_priors or not selection.multi_label,
        all_classes=by_priors,
        activated=activated,
    )
