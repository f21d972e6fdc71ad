"""``test_cfg`` and its ``postproc`` dict."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np

from ..correct import MOST_SHARE
from ..registry import BUILT_IN_FUSIONS, FUSIONS
from . import values
from .nms import parse_nms
from .per_class import Classes, is_one_correction
from .settings import (
    UNLIMITED,
    Fusion,
    HeadTraits,
    Limits,
    Options,
    Selection,
    Stages,
    Voting,
)
from .typos import misspelt_key
from .values import refuse

CFG_KEYS = ('score_thr', 'nms_pre', 'min_bbox_size', 'nms', 'max_per_img', 'postproc', 'tta_cfg')
#: The keys of ``postproc`` that apply to boxes from anywhere, such as merged views.
BOX_KEYS = (
    *('box_correction', 'calibration', 'conf_thr', 'max_per_class'),
    *('class_groups', 'voting', 'voting_iou', 'class_names'),
)
POSTPROC_KEYS = (
    *('fusion', 'exponents', 'threshold_on', 'topk_on', 'multi_label', 'consensus', 'extra_fields'),
    'max_candidates',
    *BOX_KEYS,
)
EXTRA_FIELDS = ('class_scores', 'prior_inds', 'levels')
VOTING_IOU = {'score': 0.8, 'paa': 0.01}


def parse(cfg: Any, head: HeadTraits, key: str = 'test_cfg') -> Options:
    """Check a head's ``test_cfg`` and fill in the head's own defaults."""
    cfg = {**dict(head.cfg_defaults), **values.section(key, cfg)}
    _refuse_misplaced_keys(key, cfg, head)
    own_key = f'{key}.postproc'
    own = values.section(own_key, cfg.get('postproc'))
    values.known_keys(own_key, own, POSTPROC_KEYS)
    for name in (name for name in head.meaningless if own.get(name) is not None):
        refuse(f'{own_key}.{name}', own[name], 'it has no meaning for this head')
    stages = parse_stages(cfg, head, key)
    return Options(
        selection=_selection(key, cfg, own, head),
        stages=stages,
        extra_fields=_extra_fields(f'{own_key}.extra_fields', own.get('extra_fields'), head),
        has_nms_key='nms' in cfg,
        asked=head.declared.union(name for name in own if own[name] is not None),
    )


def parse_stages(cfg: Mapping[str, Any], head: HeadTraits, key: str) -> Stages:
    """The part of ``parse`` that concerns decoded candidates. It does not look for stray keys."""
    own_key = f'{key}.postproc'
    own = values.section(own_key, cfg.get('postproc'))
    classes = Classes(head.num_classes, own.get('class_names'), f'{own_key}.class_names')
    suppression = parse_nms(f'{key}.nms', cfg.get('nms'), classes)
    groups = own.get('class_groups')
    if groups is not None:
        if suppression is None or suppression.class_agnostic:
            refuse(f'{own_key}.class_groups', groups, 'it needs an nms that is not class_agnostic')
        groups = classes.groups(f'{own_key}.class_groups', groups)
    limits = _limits(key, cfg, own, classes, head)
    thresholds = suppression.params.get('iou_threshold') if suppression else None
    by_label = groups is not None or len(limits.max_per_class) or len(limits.conf_thr) > 1
    by_label = by_label or (isinstance(thresholds, np.ndarray) and thresholds.size > 1)
    correction = _box_correction(f'{own_key}.box_correction', own.get('box_correction'), classes)
    by_label = by_label or (correction is not None and len(correction) > 1)
    return Stages(
        fusion=_fusion(own_key, own, head),
        min_bbox_size=_min_size(f'{key}.min_bbox_size', cfg.get('min_bbox_size'), head),
        max_candidates=values.count(f'{own_key}.max_candidates', own.get('max_candidates')),
        consensus=values.fraction(f'{own_key}.consensus', _or(own.get('consensus'), 0)),
        suppression=suppression,
        class_groups=groups,
        voting=_voting(own_key, own, head),
        box_correction=correction,
        limits=limits,
        label_bound=classes.count(own_key, own) if by_label else None,
        calibration=values.score_map(f'{own_key}.calibration', own.get('calibration')),
    )


def _refuse_misplaced_keys(key: str, cfg: Mapping[Any, Any], head: HeadTraits) -> None:
    """Other code keeps its keys in ``test_cfg`` too, so an unknown key is not always an error."""
    for name, value in cfg.items():
        if name == 'tta_cfg' and not head.has_tta_cfg:
            refuse(f'{key}.{name}', value, 'this head merges no views; on mmdet 3 use tta_model')
        if name in CFG_KEYS or name == head.factor_thr_key:
            continue
        if name in POSTPROC_KEYS and not head.shares_cfg:
            refuse(f'{key}.{name}', value, f'it belongs in {key}.postproc')
        meant = misspelt_key(str(name), CFG_KEYS)
        if meant is not None:
            refuse(f'{key}.{name}', value, f'unknown key; did you mean {meant!r}?')


def _or(value: Any, default: Any) -> Any:
    return default if value is None else value


def _count(key: str, cfg: Mapping[str, Any], name: str, head: HeadTraits) -> int:
    count = values.count(f'{key}.{name}', cfg.get(name))
    return UNLIMITED if count == 0 and name in head.unlimited_at_zero else count


def _selection(
    key: str, cfg: Mapping[str, Any], own: Mapping[str, Any], head: HeadTraits
) -> Selection:
    def score_kind(name: str, default: str) -> str:
        return values.choice(
            f'{key}.postproc.{name}', _or(own.get(name), default), ('cls', 'fused')
        )

    factor_thr = None
    if head.factor_thr_key:
        floor = _or(cfg.get(head.factor_thr_key), -1)
        factor_thr = max(values.number(f'{key}.{head.factor_thr_key}', floor, high=1), 0) or None
    multi_label = _or(own.get('multi_label'), head.multi_label)
    return Selection(
        score_thr=values.number(f'{key}.score_thr', _or(cfg.get('score_thr'), 0), -1, 1),
        inclusive=head.inclusive,
        threshold_on=score_kind('threshold_on', head.threshold_on),
        factor_thr=factor_thr,
        nms_pre=_count(key, cfg, 'nms_pre', head),
        topk_on=score_kind('topk_on', head.topk_on),
        topk_scope=head.topk_scope,
        multi_label=values.flag(f'{key}.postproc.multi_label', multi_label),
    )


def _fusion(key: str, own: Mapping[str, Any], head: HeadTraits) -> Fusion:
    default = 'none' if head.has_factor is False and 'fusion' not in head.declared else head.fusion
    name = _or(own.get('fusion'), default)
    values.choice(f'{key}.fusion', name, [*BUILT_IN_FUSIONS, *FUSIONS])
    exponents, given = BUILT_IN_FUSIONS.get(name), own.get('exponents')
    if given is not None:
        if name != 'power':
            refuse(f'{key}.exponents', given, f"it needs fusion='power', not {name!r}")
        if not (values.is_sequence(given) and len(given) == 2):
            refuse(f'{key}.exponents', given, 'give two numbers (a, b), for cls^a * factor^b')
        a, b = (values.number(f'{key}.exponents', item, 0, 100) for item in given)
        if a == b == 0:
            refuse(f'{key}.exponents', given, 'at least one must be above 0')
        exponents = (a, b)
    if head.has_factor is False and (exponents is None or exponents[1]):
        refuse(
            f'{key}.fusion',
            name,
            'it needs a score factor (centerness, IoU or objectness), and this head has none. '
            "Use 'none', or 'power' with exponents (a, 0)",
        )
    return Fusion(name, exponents, FUSIONS.get(name))


def _min_size(key: str, value: Any, head: HeadTraits) -> float | None:
    size = values.number(key, _or(value, -1))
    return size if size > 0 or (size == 0 and head.drops_empty_boxes) else None


def _voting(key: str, own: Mapping[str, Any], head: HeadTraits) -> Voting | None:
    method, iou = own.get('voting', head.voting), own.get('voting_iou')
    if method is not None and method is not False:
        values.choice(f'{key}.voting', method, [*VOTING_IOU, 'none'])
    if method in VOTING_IOU:
        return Voting(method, values.fraction(f'{key}.voting_iou', _or(iou, VOTING_IOU[method])))
    if iou is not None:
        refuse(f'{key}.voting_iou', iou, f'it needs voting, one of {", ".join(VOTING_IOU)}')
    return None


def _box_correction(key: str, value: Any, classes: Classes) -> np.ndarray | None:
    def sides(name: str, given: Any) -> list[float]:
        if not (values.is_sequence(given) and len(given) == 4):
            refuse(name, given, 'give four shares of the width and height, for x1, y1, x2 and y2')
        return [values.number(name, share, -MOST_SHARE, MOST_SHARE) for share in given]

    if value is None:
        return None
    is_for_all = is_one_correction(value)
    rows = [sides(key, value)] if is_for_all else classes.table(key, value, sides, [0.0] * 4)
    return np.array(rows, np.float32) if np.any(rows) else None


def _limits(
    key: str, cfg: Mapping[str, Any], own: Mapping[str, Any], classes: Classes, head: HeadTraits
) -> Limits:
    def floor(name: str, value: Any) -> float:
        return -np.inf if value is None else values.fraction(name, value)

    conf_thr = classes.table(f'{key}.postproc.conf_thr', own.get('conf_thr'), floor, -np.inf)
    cap_key, cap = f'{key}.postproc.max_per_class', own.get('max_per_class')
    caps = classes.table(cap_key, cap, values.count, UNLIMITED)
    if set(caps) == {UNLIMITED}:
        caps = []
    elif len(caps) == 1:
        caps *= classes.count(cap_key, cap)
    max_per_img = _count(key, cfg, 'max_per_img', head)
    return Limits(np.array(conf_thr, np.float32), np.array(caps, np.int64), max_per_img)


def _extra_fields(key: str, value: Any, head: HeadTraits) -> tuple[str, ...]:
    names = [value] if isinstance(value, str) else _or(value, [])
    if not values.is_sequence(names):
        refuse(key, value, f'give a list of any of {", ".join(EXTRA_FIELDS)}')
    if len(names) and not head.has_fields:
        refuse(key, value, "it needs mmdet 3: mmdet 2's results hold only boxes, scores and labels")
    fields = [name for name in EXTRA_FIELDS if name not in head.meaningless]
    return tuple(values.choice(key, name, fields) for name in names)
