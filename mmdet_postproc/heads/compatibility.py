"""Detect options that would be silently ignored when other code does part of the work.

That code is mmdet's, during export or in its test-time augmentation wrapper, or a user's override
that selects candidates itself. The checks use the resolved options, including class defaults.
"""

from __future__ import annotations

from typing import Any, Iterable, Mapping

import numpy as np
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead

from ..core.config import values
from ..core.config.traits import UNLIMITED
from ..core.instances import Instances
from ..core.options import CFG_KEYS, Options, parse
from ..core.registry import MMCV_SUPPRESSIONS
from ..core.select.exact import passes
from ..core.stages.suppression.config import Method
from ..core.tracing import is_tracing
from ..errors import OptionError
from .head_options import HeadOptions
from .hooks import BATCH

#: Attribute of an RoI head's twin that holds the class name of the detector's stock RPN.
STOCK_RPN = '_postproc_stock_rpn'
_OVERRIDE_ADVICE = 'Move its decoding into postproc_decode, or let its override call super()'


def exporter() -> str | None:
    """Return 'mmdeploy' while its rewrites are active, 'trace' under a tracer, or None."""
    if str(getattr(getattr(BaseDenseHead, BATCH), '__module__', '')).startswith('mmdeploy.'):
        return 'mmdeploy'
    return 'trace' if is_tracing() else None


def is_test_cfg(value: object) -> bool:
    return isinstance(value, dict) and not value.keys().isdisjoint(CFG_KEYS)


def ignored_by_stock(
    processor: HeadOptions, cfg: Mapping[str, Any] | None, unread: Iterable[str] = ()
) -> list[str]:
    """List the active options that mmdet's code would ignore.

    ``unread`` names the keys of ``cfg``, besides ``postproc``, that the stock code does not read.
    """
    ignored_keys = {'postproc', 'nms', *unread}
    stock_cfg = {k: v for k, v in values.section('test_cfg', cfg).items() if k not in ignored_keys}
    options = processor.options(cfg)
    plugin, stock = _settings(options), _settings(parse(stock_cfg, processor.traits(stock=True)))
    lost = [name for name in {**plugin, **stock} if plugin.get(name) != stock.get(name)]
    nms = options.stages.method
    if nms is not None and 'nms' in unread:
        return [*lost, 'nms']
    if nms is None or nms.type in MMCV_SUPPRESSIONS:
        return lost
    if nms.type not in ('nms', 'soft_nms'):
        return [*lost, 'nms.type']
    if nms.params['metric'] != 'iou':
        lost.append('nms.metric')
    if len(nms.params['iou_threshold']) > 1:
        lost.append('nms.iou_threshold')
    return lost


def _settings(options: Options) -> dict[str, object]:
    """Map each config key except ``nms`` to its resolved value."""
    settings = {key: value for stage in options.stages for key, value in stage.settings().items()}
    settings.pop('nms', None)
    return dict(options.selection._asdict(), **settings, extra_fields=options.extra_fields)


def _true_keys(conditions: Mapping[str, object]) -> list[str]:
    return [name for name, holds in conditions.items() if holds]


def lost_in_stock_export(
    processor: HeadOptions, cfg: Mapping[str, Any] | None, exporter: str
) -> list[str]:
    """List the options that an export through mmdet's or mmdeploy's code would ignore."""
    family, nms = processor.family, processor.options(cfg).stages.method
    if exporter == 'trace' or 'nms' in family.unread_keys:  # query heads export no NMS
        lost = ignored_by_stock(processor, cfg, family.unread_keys)
    else:  # these exporters always emit plain per-class NMS
        has_min_size = (values.section('test_cfg', cfg).get('min_bbox_size') or 0) > 0
        lost = ignored_by_stock(processor, cfg, ['min_bbox_size'] if has_min_size else [])
        lost += ['nms=None'] if nms is None else _ignored_by_plain_nms(nms)
    if processor.has_custom_decoding():
        lost.append('postproc_decode')
    if family.activation() != family.stock_activation():
        lost.append('postproc_activation')
    return lost


def require_exportable(
    processor: HeadOptions, cfg: Mapping[str, Any] | None, exporter: str, obstacles: list[str]
) -> None:
    """Raise if falling back to the stock export, due to ``obstacles``, would drop options."""
    if lost := lost_in_stock_export(processor, cfg, exporter):
        raise OptionError(
            f'{type(processor.head).__name__} cannot be traced or exported with {", ".join(lost)}: '
            f"mmdet's code would ignore that, and the plugin's graph does not support "
            f'{"; ".join(obstacles)}'
        )


def require_same_proposals(processor: HeadOptions, cfg: Mapping[str, Any] | None) -> None:
    """Raise if an RoI head with options has a stock RPN, whose proposals mmdeploy changes."""
    rpn = vars(processor.head.roi_head).get(STOCK_RPN)
    lost = lost_in_stock_export(processor, cfg, 'mmdeploy') if rpn else []
    if lost:
        raise OptionError(
            f'mmdeploy gives a stock {rpn} other proposals than PyTorch does, so the graph would '
            f'not have the detections for which {", ".join(lost)} were chosen. Set the type of '
            f"model.rpn_head to 'PostProc{rpn}'"
        )


def _ignored_by_plain_nms(nms: Method) -> list[str]:
    keys = {f'nms.{key}': nms.params.get(key) for key in ('offset', 'score_threshold')}
    keys.update({'nms.type': nms.type == 'soft_nms', 'nms.class_agnostic': nms.class_agnostic})
    return _true_keys({**keys, 'nms.max_num': nms.max_num != UNLIMITED})


def require_no_ignored_options(processor: HeadOptions) -> None:
    """Raise if options are set on a head that produced detections without the plugin."""
    unread = processor.family.unread_keys if 'nms' in processor.family.unread_keys else []
    lost = ignored_by_stock(processor, processor.cfg(), unread)
    configured = sorted(processor.options().given_keys - {'class_names'})
    if lost or configured:
        raise OptionError(
            f'{type(processor.head).__name__} made its detections without reaching the plugin, so '
            f'{", ".join(dict.fromkeys(lost + configured))} had no effect. {_OVERRIDE_ADVICE}'
        )


def filter_custom_selection(
    processor: HeadOptions, candidates: Instances, options: Options
) -> np.ndarray:
    """Return the indices to keep among candidates that a user's override selected.

    A selection option can still be applied only if it narrows that selection. Others are errors.
    """
    selection, fusion = options.selection, options.stages.fusion
    narrows = selection.threshold_on == 'fused' and (fusion.exponents or (0,))[0] >= 1
    impossible = {
        'threshold_on': not narrows,
        'topk_on': selection.nms_pre != UNLIMITED,
        'multi_label': True,
        'extra_fields': options.extra_fields,
        # The override may already have multiplied the class score by the factor.
        'fusion': candidates.factors is None and processor.family.traits.get('has_factor', True),
    }
    if rejected := options.given_keys.intersection(_true_keys(impossible)):
        name = min(rejected)
        raise OptionError(
            f'postproc.{name} cannot be applied: {type(processor.head).__name__} selects and '
            f'scores its candidates itself. {_OVERRIDE_ADVICE}'
        )
    if 'threshold_on' not in options.given_keys:
        return np.arange(len(candidates.scores))
    fused = fusion.fuse(candidates.scores, candidates.factors)
    return np.flatnonzero(passes(fused, selection.score_thr, selection.inclusive))


def lost_in_stock_merge(options: Options, tta_cfg: Mapping[str, Any] | None) -> list[str]:
    """List the options that ``DetTTAModel`` would undo when it runs NMS over all views."""
    decays = ((tta_cfg or {}).get('nms') or {}).get('type') == 'soft_nms'
    lost = [name for stage in options.stages for name in stage.lost_in_stock_tta(decays)]
    return [*lost, 'extra_fields'] if options.extra_fields else lost
