"""The settings of each stage, as the pipeline reads them."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Callable, Mapping, NamedTuple

import numpy as np

from ...errors import OptionError
from ..score_map import ScoreMap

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


class Fusion(NamedTuple):
    name: str = 'none'
    #: (a, b) of cls^a * factor^b, or None for a registered function.
    exponents: tuple[float, float] | None = (1.0, 0.0)
    function: Callable[..., Any] | None = None


class Selection(NamedTuple):
    score_thr: float
    inclusive: bool
    threshold_on: str
    factor_thr: float | None
    nms_pre: int
    topk_on: str
    topk_scope: str
    multi_label: bool


class Suppression(NamedTuple):
    type: str
    #: The method's own keys, checked and with their defaults filled in.
    params: Mapping[str, Any]
    class_agnostic: bool = False
    max_num: int = UNLIMITED
    #: Set for a method that is not built in. It is called with all boxes and their groups.
    function: Callable[..., Any] | None = None

    @property
    def decays(self) -> bool:
        """Whether running it twice would lower a score twice."""
        return self.type in ('soft_nms', 'matrix_nms')


class Voting(NamedTuple):
    method: str
    iou: float


class Limits(NamedTuple):
    #: float32, one entry for each class or one for all.
    conf_thr: np.ndarray = np.full(1, -np.inf, np.float32)
    #: int64, one entry for each class, or empty for no cap.
    max_per_class: np.ndarray = np.zeros(0, np.int64)
    max_per_img: int = UNLIMITED


@dataclass(frozen=True, eq=False)
class Stages:
    """Everything that happens to decoded candidates."""

    fusion: Fusion = field(default_factory=Fusion)
    min_bbox_size: float | None = None
    #: How much a score follows the support of the box's neighbours, from 0 to 1.
    consensus: float = 0.0
    suppression: Suppression | None = None
    #: The group of each class, or None where each class is its own.
    class_groups: np.ndarray | None = None
    voting: Voting | None = None
    #: float32 shares of width and height to add to x1, y1, x2, y2: a row a class, or one for all.
    box_correction: np.ndarray | None = None
    limits: Limits = field(default_factory=Limits)
    #: Labels must be below this, because some table is indexed by them. None where none is.
    label_bound: int | None = None
    #: Maps the final scores. ``limits.conf_thr`` speaks of the mapped ones.
    calibration: ScoreMap | None = None
    #: How many of an image's candidates enter the stages at all.
    max_candidates: int = UNLIMITED

    @cached_property
    def uncalibrated_limits(self) -> Limits:
        """The same limits for scores that are not yet mapped, so that NMS can stop early."""
        if self.calibration is None:
            return self.limits
        return self.limits._replace(conf_thr=self.calibration.old_thresholds(self.limits.conf_thr))


@dataclass(frozen=True, eq=False)
class Options:
    selection: Selection
    stages: Stages
    extra_fields: tuple[str, ...]
    #: The config has an ``nms`` key, if only None. One that is just for training may have none.
    has_nms_key: bool
    #: The keys of ``postproc`` that the config or the user's class has set.
    asked: frozenset[str]

    def require_nms_key(self) -> None:
        if not self.has_nms_key:
            raise OptionError('test_cfg has no nms: give one, or nms=None to skip suppression')
