"""Test-time augmentation: which stages run on each view, and which on all views together."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Mapping, NamedTuple

from ..core.config import values
from ..core.config.traits import HeadTraits
from ..core.stages.base import UnderTTA
from ..core.stages.limits import Limits
from ..core.stages.order import Stages, postproc_keys
from ..core.stages.suppression.config import Method
from ..core.stages.suppression.stage import Suppression

#: The keys that ``tta_cfg.postproc`` takes.
MERGED_KEYS = (*postproc_keys(UnderTTA.MERGED, UnderTTA.EITHER), 'class_names')
_KEYS = ('nms', 'max_per_img', 'postproc')

#: The axes, 0 for x and 1 for y, that each of mmdet's ``flip_direction`` mirrors.
FLIPPED_AXES = dict(horizontal=(0,), vertical=(1,), diagonal=(0, 1))


class ViewPlan(NamedTuple):
    """The stages to run on each view, and then on the detections of all views together."""

    each: Stages
    merged: Stages


def plan_views(configs: tuple[Any, Any], head: HeadTraits, key: str = 'tta_cfg') -> ViewPlan:
    """Plan from a head's ``test_cfg`` and a ``tta_cfg``, which inherits what it leaves out.

    Each view is finished as usual, and WBF or the ``nms`` of ``tta_cfg`` merges the results. Where
    that would run one method twice, or decay scores twice, only the merge suppresses.
    """
    test_cfg, tta_cfg = values.section('test_cfg', configs[0]), values.section(key, configs[1])
    values.known_keys(key, tta_cfg, _KEYS)
    tta_own = values.section(f'{key}.postproc', tta_cfg.get('postproc'))
    values.known_keys(f'{key}.postproc', tta_own, MERGED_KEYS)
    head_own = values.section('test_cfg.postproc', test_cfg.get('postproc'))
    own = Stages.parse(test_cfg, head, 'test_cfg').without(UnderTTA.MERGED)
    first = own.method

    # mmdet 2 has no wrapper to ask for, so a twin without options must merge as its stock head.
    as_stock = head.has_tta_cfg and configs[1] is None and not head_own
    nms = tta_cfg.get('nms', _default_nms(test_cfg, first, as_stock))
    if nms is not None and first is not None:
        nms = {'class_agnostic': first.class_agnostic, **values.section(f'{key}.nms', nms)}
    inherited = {name: head_own[name] for name in MERGED_KEYS if name in head_own}
    if 'voting' in tta_own:
        inherited.pop('voting_iou', None)
    max_per_img = tta_cfg.get('max_per_img', test_cfg.get('max_per_img'))
    cfg = dict(nms=nms, max_per_img=max_per_img, postproc={**inherited, **tta_own})
    merged = Stages.parse(cfg, head._replace(has_factor=False, declared=frozenset()), key)

    second = merged.method
    fuses = second is not None and second.type == 'wbf'
    decays_twice = first is not None and second is not None and first.decays and second.decays
    if decays_twice or not (fuses or 'nms' in tta_cfg):
        return ViewPlan(replace(own, suppression=None, voting=None, limits=Limits()), merged)
    if own.suppression is not None and merged.suppression is not None and fuses:
        before = _before_fusing(own.suppression, merged.suppression, 'nms' in tta_cfg)
        own = replace(own, suppression=before, num_classes=merged.num_classes)
    # A score that one view finds too low may still count towards the merged one.
    each = replace(own, limits=replace(own.limits, conf_thr=Limits().conf_thr))
    return ViewPlan(each, merged if 'voting' in tta_own else replace(merged, voting=None))


def _before_fusing(own: Suppression, merge: Suppression, has_own_method: bool) -> Suppression:
    """The head's suppression, as it runs on each view when WBF merges them."""
    method = own.method
    if method.type == 'wbf' and not has_own_method:  # the config's conf_type is for the merge
        method = method._replace(params={**method.params, 'conf_type': None})
    # WBF leaves the boxes of one view apart, so classes that it joins must compete there too.
    method = method._replace(class_agnostic=method.class_agnostic or merge.method.class_agnostic)
    return Suppression(
        method, own.class_groups if merge.class_groups is None else merge.class_groups
    )


def _default_nms(test_cfg: Mapping[str, Any], own: Method | None, as_stock: bool) -> Any:
    """WBF, as suppression keeps every view's false boxes and loses mAP from a few views on."""
    if own is None:
        return test_cfg.get('nms') if as_stock else dict(type='wbf')
    is_mmcvs = own.type in ('nms', 'soft_nms')
    # A method that is not built in may be for rotated boxes, which WBF cannot average.
    if own.function is not None or own.type == 'wbf' or (as_stock and is_mmcvs):
        return test_cfg['nms']
    return dict(type='wbf', max_num=own.max_num)
