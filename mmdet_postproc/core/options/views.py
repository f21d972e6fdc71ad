"""Test-time augmentation: which stages run on each view, and which on all views together."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from . import values
from .parse import BOX_KEYS, parse_stages
from .settings import HeadTraits, Limits, Stages

_KEYS = ('nms', 'max_per_img', 'postproc')


class ViewPlan(NamedTuple):
    each: Stages
    merged: Stages


def plan_views(configs: tuple[Any, Any], head: HeadTraits, key: str = 'tta_cfg') -> ViewPlan:
    """Plan from a head's ``test_cfg`` and a ``tta_cfg``, which inherits what it leaves out.

    Without an ``nms`` in ``tta_cfg`` the head's method runs once, on the candidates of all views.
    With one, each view is first suppressed as usual, unless both methods would decay the scores.
    WBF always fuses finished views: it counts how many of them agree.
    """
    test_cfg, tta_cfg = values.section('test_cfg', configs[0]), values.section(key, configs[1])
    values.known_keys(key, tta_cfg, _KEYS)
    tta_own = values.section(f'{key}.postproc', tta_cfg.get('postproc'))
    values.known_keys(f'{key}.postproc', tta_own, BOX_KEYS)
    head_own = values.section('test_cfg.postproc', test_cfg.get('postproc'))
    own = replace(parse_stages(test_cfg, head, 'test_cfg'), calibration=None)

    cfg = {name: tta_cfg.get(name, test_cfg.get(name)) for name in ('nms', 'max_per_img')}
    if cfg['nms'] is not None and own.suppression is not None:
        nms = values.section(f'{key}.nms', cfg['nms'])
        cfg['nms'] = {'class_agnostic': own.suppression.class_agnostic, **nms}
    inherited = {name: head_own[name] for name in BOX_KEYS if name in head_own}
    if 'voting' in tta_own:
        inherited.pop('voting_iou', None)
    cfg['postproc'] = {**inherited, **tta_own}
    merged = parse_stages(cfg, head._replace(has_factor=False), key)

    first, second = own.suppression, merged.suppression
    fuses = second is not None and second.type == 'wbf'
    decays_twice = first is not None and second is not None and first.decays and second.decays
    if decays_twice or not (fuses or 'nms' in tta_cfg):
        return ViewPlan(replace(own, suppression=None, voting=None, limits=Limits()), merged)
    if first is not None and 'nms' not in tta_cfg:  # the config's conf_type is for the views
        own = replace(own, suppression=first._replace(params={**first.params, 'conf_type': None}))
    # A score that one view finds too low may still count towards the merged one.
    each = replace(own, limits=own.limits._replace(conf_thr=Limits().conf_thr))
    return ViewPlan(each, merged if 'voting' in tta_own else replace(merged, voting=None))
