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

    per_view: Stages
    merged: Stages


def plan_views(configs: tuple[object, object], head: HeadTraits, key: str = 'tta_cfg') -> ViewPlan:
    """Decide which stages run on each view and which on the merged result.

    Each view is post-processed as usual, and WBF or the ``nms`` of ``tta_cfg`` merges the results.
    If that would run one method twice, or decay scores twice, only the merge suppresses.

    Args:
        configs: The head's ``test_cfg`` and a ``tta_cfg``, which inherits omitted keys from it.
            Either may be None.
        head: The head's defaults.
        key: The name of ``tta_cfg`` in error messages.

    Returns:
        The stages for each view, and those for the merge.
    """
    test_cfg, tta_cfg = values.section('test_cfg', configs[0]), values.section(key, configs[1])
    values.known_keys(key, tta_cfg, _KEYS)
    tta_postproc = values.section(f'{key}.postproc', tta_cfg.get('postproc'))
    values.known_keys(f'{key}.postproc', tta_postproc, MERGED_KEYS)
    head_postproc = values.section('test_cfg.postproc', test_cfg.get('postproc'))
    head_stages = Stages.parse(test_cfg, head, 'test_cfg').without(UnderTTA.MERGED)
    view_method = head_stages.method

    # mmdet 2 has no opt-in TTA wrapper, so a twin without options must merge like its stock head.
    as_stock = head.has_tta_cfg and configs[1] is None and not head_postproc
    nms = tta_cfg.get('nms', _default_nms(test_cfg, view_method, as_stock))
    if nms is not None and view_method is not None:
        nms = {'class_agnostic': view_method.class_agnostic, **values.section(f'{key}.nms', nms)}
    inherited = {name: head_postproc[name] for name in MERGED_KEYS if name in head_postproc}
    if 'voting' in tta_postproc:
        inherited.pop('voting_iou', None)
    max_per_img = tta_cfg.get('max_per_img', test_cfg.get('max_per_img'))
    cfg = dict(nms=nms, max_per_img=max_per_img, postproc={**inherited, **tta_postproc})
    merged = Stages.parse(cfg, head._replace(has_factor=False, declared=frozenset()), key)

    merge_method = merged.method
    fuses = merge_method is not None and merge_method.type == 'wbf'
    decays_twice = (
        view_method is not None
        and merge_method is not None
        and view_method.decays
        and merge_method.decays
    )
    if decays_twice or not (fuses or 'nms' in tta_cfg):
        return ViewPlan(
            replace(head_stages, suppression=None, voting=None, limits=Limits()), merged
        )
    if head_stages.suppression is not None and merged.suppression is not None and fuses:
        suppression = _before_fusing(head_stages.suppression, merged.suppression, 'nms' in tta_cfg)
        head_stages = replace(head_stages, suppression=suppression, num_classes=merged.num_classes)
    # A score below conf_thr in one view can still contribute to the merged score.
    per_view = replace(head_stages, limits=replace(head_stages.limits, conf_thr=Limits().conf_thr))
    return ViewPlan(per_view, merged if 'voting' in tta_postproc else replace(merged, voting=None))


def _before_fusing(
    suppression: Suppression, merge: Suppression, has_merge_method: bool
) -> Suppression:
    """The head's suppression, as it runs on each view when WBF merges them."""
    method = suppression.method
    if method.type == 'wbf' and not has_merge_method:  # the config's conf_type is for the merge
        method = method._replace(params={**method.params, 'conf_type': None})
    # WBF never fuses boxes of one view, so per-view suppression needs the same class grouping.
    method = method._replace(class_agnostic=method.class_agnostic or merge.method.class_agnostic)
    return Suppression(
        method, suppression.class_groups if merge.class_groups is None else merge.class_groups
    )


def _default_nms(test_cfg: Mapping[str, Any], method: Method | None, as_stock: bool) -> object:
    """Default to WBF: NMS keeps every view's false positives, and loses mAP with more views."""
    if method is None:
        return test_cfg.get('nms') if as_stock else dict(type='wbf')
    is_stock_method = method.type in ('nms', 'soft_nms')
    # A method that is not built in may be for rotated boxes, which WBF cannot average.
    if method.function is not None or method.type == 'wbf' or (as_stock and is_stock_method):
        return test_cfg['nms']
    return dict(type='wbf', max_num=method.max_num)
