"""``PostProcQueryMixin``."""

from __future__ import annotations

import inspect

import torch
from mmdet.models.dense_heads import detr_head
from torch import nn

from ...stack import MMDET2
from ..bases import MixinMeta
from ..declarations import Declarations
from ..dispatch import plugin_method
from ..family import stock_bases
from .families import Query


def _is_plain_detr(head: nn.Module) -> bool:
    return next(iter(stock_bases(type(head).__mro__)), None) is detr_head.DETRHead


class PostProcQueryMixin(Declarations, metaclass=MixinMeta):
    """Replaces a query head's post-processing. List it among the bases, in any position.

    It adds no constructor arguments: ``test_cfg`` configures it. Override ``postproc_decode`` for a
    custom box coding. See ``Declarations`` for that method and the class attributes.
    """

    postproc_kind = Query

    # ``DETRHead`` skips the next two steps for its subclasses, so they are repeated here.

    def __init__(self, *args: object, **kwargs: object) -> None:
        """Weight the background class in the loss."""
        if not _is_plain_detr(self):
            super().__init__(*args, **kwargs)
            return
        call = inspect.signature(detr_head.DETRHead).bind(*args, **kwargs)
        call.apply_defaults()
        loss, background = dict(call.arguments['loss_cls']), None
        if isinstance(loss.get('class_weight'), float):
            background = loss.pop('bg_cls_weight', loss['class_weight'])
            weights = [loss['class_weight']] * call.arguments['num_classes'] + [background]
            call.arguments['loss_cls'] = dict(loss, class_weight=torch.tensor(weights))
        super().__init__(*call.args, **call.kwargs)
        self.bg_cls_weight = background or 0

    def _load_from_state_dict(self, *args: object, **kwargs: object) -> None:
        """On mmdet 2, rename the keys of its early checkpoints."""
        if not (MMDET2 and _is_plain_detr(self)):
            self.postproc_stock()._load_from_state_dict(*args, **kwargs)
            return
        as_stock = object.__new__(detr_head.DETRHead)
        as_stock.__dict__ = vars(self)
        as_stock._load_from_state_dict(*args, **kwargs)

    if MMDET2:
        simple_test = plugin_method('simple_test')
        get_bboxes = plugin_method('get_bboxes')
        _get_bboxes_single = plugin_method('_get_bboxes_single')
        onnx_export = plugin_method('onnx_export')
    else:
        predict = plugin_method('predict')
        predict_by_feat = plugin_method('predict_by_feat')
        _predict_by_feat_single = plugin_method('_predict_by_feat_single')
