"""What a head does where its config is silent."""

from __future__ import annotations

from typing import Any, NamedTuple

#: Stands for "no limit" in every count.
UNLIMITED = 2**62


class HeadTraits(NamedTuple):
    """What a head does when the config is silent. The defaults are ``BaseDenseHead``'s."""

    fusion: str = 'product'
    threshold_on: str = 'cls'
    topk_on: str = 'cls'
    multi_label: bool = True
    voting: str | None = None
    #: ``score_thr`` keeps a score that equals it.
    inclusive: bool = False
    #: What ``nms_pre`` counts: 'level' (candidates of each level), 'image' (of all levels
    #: together) or 'priors' (priors of each level, with all their classes).
    topk_scope: str = 'level'
    #: The ``test_cfg`` key, if any, that holds a floor for the score factor.
    factor_thr_key: str | None = None
    #: ``min_bbox_size=0`` drops boxes without area. Where stock mmdet never reads that key, its
    #: configs still say 0, and a twin must keep what the stock head keeps.
    drops_empty_boxes: bool = True
    #: The counts in ``test_cfg`` for which the stock head takes 0 as no limit.
    unlimited_at_zero: tuple[str, ...] = ()
    #: Pairs of a key of ``test_cfg`` and what stands in for it when it is absent.
    cfg_defaults: tuple[tuple[str, Any], ...] = ()
    #: The keys of ``postproc`` and the extra fields that mean nothing for this head.
    meaningless: tuple[str, ...] = ()
    #: None where only a prediction can tell.
    has_factor: bool | None = None
    num_classes: int | None = None
    #: The results have room for ``extra_fields``.
    has_fields: bool = True
    #: ``test_cfg.tta_cfg`` is read, as the detector has no wrapper for test-time augmentation.
    has_tta_cfg: bool = False
    #: Code of the user's reads ``test_cfg`` too, so keys like ``multi_label`` may be meant for it.
    shares_cfg: bool = False
    #: The fields that a user's class has set, in ``postproc_defaults``.
    declared: frozenset[str] = frozenset()
