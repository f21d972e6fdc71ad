"""Which options hold where other code does a part of the work. One that would not is an error.

That code is mmdet's under an export or in its own wrapper for test-time augmentation, or a user's
that selects by itself. All of it is judged from the resolved options, class defaults included.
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

#: The attribute in which an RoI head's twin has the class name of its detector's stock RPN.
STOCK_RPN = '_postproc_stock_rpn'
_LEAVE_IT = 'Move its decoding into postproc_decode, or let its override call super()'


def exporter() -> str | None:
    """'mmdeploy' while it has put its own methods in place of mmdet's, else 'trace' or None."""
    if str(getattr(getattr(BaseDenseHead, BATCH), '__module__', '')).startswith('mmdeploy.'):
        return 'mmdeploy'
    return 'trace' if is_tracing() else None


def is_test_cfg(value: Any) -> bool:
    return isinstance(value, dict) and not value.keys().isdisjoint(CFG_KEYS)


def beyond_stock(processor: HeadOptions, cfg: Any, unread: Iterable[str] = ()) -> list[str]:
    """The options in force that mmdet's code would leave out, if it read all keys but these."""
    left_out = {'postproc', 'nms', *unread}
    plain = {k: v for k, v in values.section('test_cfg', cfg).items() if k not in left_out}
    options = processor.options(cfg)
    own, stock = _settings(options), _settings(parse(plain, processor.traits(stock=True)))
    lost = [name for name in {**own, **stock} if own.get(name) != stock.get(name)]
    nms = options.stages.method
    if nms is not None and 'nms' in unread:
        return [*lost, 'nms']
    if nms is None or nms.type in MMCV_SUPPRESSIONS:
        return lost
    if nms.type not in ('nms', 'soft_nms'):
        return [*lost, 'nms.type']
    lost += ['nms.metric'] * (nms.params['metric'] != 'iou')
    return lost + ['nms.iou_threshold'] * (len(nms.params['iou_threshold']) > 1)


def _settings(options: Options) -> dict[str, object]:
    """Each setting but ``nms``, under the name of its key."""
    own = {key: value for stage in options.stages for key, value in stage.settings().items()}
    own.pop('nms', None)
    return dict(options.selection._asdict(), **own, extra_fields=options.extra_fields)


def _true(conditions: Mapping[str, Any]) -> list[str]:
    return [name for name, is_so in conditions.items() if is_so]


def lost_in_stock_export(processor: HeadOptions, cfg: Any, exporter: str) -> list[str]:
    """What an export would leave out if it ran mmdet's code, or mmdeploy's."""
    family, nms = processor.family, processor.options(cfg).stages.method
    if exporter == 'trace' or 'nms' in family.unread_keys:  # no exporter suppresses queries
        lost = beyond_stock(processor, cfg, family.unread_keys)
    else:  # these emit plain NMS for each class, whatever the config says
        is_sized = (values.section('test_cfg', cfg).get('min_bbox_size') or 0) > 0
        lost = beyond_stock(processor, cfg, ['min_bbox_size'] * is_sized)
        lost += ['nms=None'] if nms is None else _beyond_plain_nms(nms)
    lost += ['postproc_decode'] * processor.has_own_decoding()
    return lost + ['postproc_activation'] * (family.activation() != family.stock_activation())


def require_exportable(
    processor: HeadOptions, cfg: Any, exporter: str, obstacles: list[str]
) -> None:
    """For an export that these obstacles keep from the plugin's own graph."""
    if lost := lost_in_stock_export(processor, cfg, exporter):
        raise OptionError(
            f'{type(processor.head).__name__} cannot be traced or exported with {", ".join(lost)}: '
            f"mmdet's code would leave that out, and the plugin's graph cannot take "
            f'{"; ".join(obstacles)}'
        )


def require_same_proposals(processor: HeadOptions, cfg: Any) -> None:
    """For an RoI head under mmdeploy, whose own RPN code suppresses proposals across levels."""
    rpn = vars(processor.head.roi_head).get(STOCK_RPN)
    lost = lost_in_stock_export(processor, cfg, 'mmdeploy') if rpn else []
    if lost:
        raise OptionError(
            f'mmdeploy gives a stock {rpn} other proposals than PyTorch does, so the graph would '
            f'not have the detections for which {", ".join(lost)} were chosen. Set the type of '
            f"model.rpn_head to 'PostProc{rpn}'"
        )


def _beyond_plain_nms(nms: Method) -> list[str]:
    keys = {f'nms.{key}': nms.params.get(key) for key in ('offset', 'score_threshold')}
    keys.update({'nms.type': nms.type == 'soft_nms', 'nms.class_agnostic': nms.class_agnostic})
    return _true({**keys, 'nms.max_num': nms.max_num != UNLIMITED})


def require_nothing_skipped(processor: HeadOptions) -> None:
    """For a head that has made its detections without the plugin."""
    unread = processor.family.unread_keys * ('nms' in processor.family.unread_keys)
    lost = beyond_stock(processor, processor.cfg(), unread)
    asked = sorted(processor.options().given_keys - {'class_names'})
    if lost or asked:
        raise OptionError(
            f'{type(processor.head).__name__} made its detections without reaching the plugin, so '
            f'{", ".join(dict.fromkeys(lost + asked))} had no effect. {_LEAVE_IT}'
        )


def own_selection_rows(
    processor: HeadOptions, candidates: Instances, options: Options
) -> np.ndarray:
    """The rows to keep of candidates that the head's own code chose, in a way that we cannot see.

    An option of the selection can be honoured now only if it would have chosen fewer of them.
    """
    selection, fusion = options.selection, options.stages.fusion
    narrows = selection.threshold_on == 'fused' and (fusion.exponents or (0,))[0] >= 1
    impossible = {
        'threshold_on': not narrows,
        'topk_on': selection.nms_pre != UNLIMITED,
        'multi_label': True,
        'extra_fields': options.extra_fields,
        # It may have multiplied the factor in, and then the class score is gone.
        'fusion': candidates.factors is None and processor.family.traits.get('has_factor', True),
    }
    for name in options.given_keys.intersection(_true(impossible)):
        raise OptionError(
            f'postproc.{name} cannot be applied: {type(processor.head).__name__} chooses and '
            f'scores its candidates in code of its own. {_LEAVE_IT}'
        )
    if 'threshold_on' not in options.given_keys:
        return np.arange(len(candidates.scores))
    fused = fusion.fuse(candidates.scores, candidates.factors)
    return np.flatnonzero(passes(fused, selection.score_thr, selection.inclusive))


def lost_in_stock_merge(options: Options, tta_cfg: Any) -> list[str]:
    """What ``DetTTAModel`` would undo when it suppresses the finished views together."""
    decays = ((tta_cfg or {}).get('nms') or {}).get('type') == 'soft_nms'
    lost = [name for stage in options.stages for name in stage.lost_in_stock_tta(decays)]
    return [*lost, 'extra_fields'] if options.extra_fields else lost
