"""A head's defaults for the options that its config does not set."""

from __future__ import annotations

from typing import NamedTuple

#: Stands for "no limit" in every count.
UNLIMITED = 2**62


class HeadTraits(NamedTuple):
    """A head's defaults and capabilities. The default values are ``BaseDenseHead``'s."""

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
    #: The ``test_cfg`` key, if any, that holds a threshold for the score factor.
    factor_thr_key: str | None = None
    #: ``min_bbox_size=0`` drops boxes without area. False where the stock head never reads that
    #: key: its configs still set 0, and the replacement head must keep the same boxes.
    drops_empty_boxes: bool = True
    #: The counts in ``test_cfg`` for which the stock head takes 0 as no limit.
    unlimited_at_zero: tuple[str, ...] = ()
    #: (key, default) pairs for keys that are missing from ``test_cfg``.
    cfg_defaults: tuple[tuple[str, object], ...] = ()
    #: The keys of ``postproc`` and the extra fields that do not apply to this head.
    unsupported_keys: tuple[str, ...] = ()
    #: Whether the head has a score factor. None if that is known only from its outputs.
    has_factor: bool | None = None
    num_classes: int | None = None
    #: The result type can hold ``extra_fields``.
    has_fields: bool = True
    #: ``test_cfg.tta_cfg`` is read, as the detector has no wrapper for test-time augmentation.
    has_tta_cfg: bool = False
    #: User code reads ``test_cfg`` too, so keys like ``multi_label`` may be meant for it.
    shares_cfg: bool = False
    #: The fields that a user's class has set, in ``postproc_defaults``.
    declared: frozenset[str] = frozenset()
