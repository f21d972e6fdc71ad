"""``PostProcMixin``."""

from __future__ import annotations

from typing import Any

from mmdet.models.dense_heads.base_dense_head import BaseDenseHead

from ...stack import MMDET2
from ..bases import Mixing
from ..declarations import Declarations
from ..dispatch import plugin_method
from ..head_options import HeadOptions
from ..hooks import FINISH, FINISH_MASKS
from . import families  # noqa: F401  (defining them declares them)
from .base import Dense

if MMDET2:
    from ...views.mmdet2 import merge_dense_views


class PostProcMixin(BaseDenseHead, Declarations, metaclass=Mixing):
    """Takes over a dense head's post-processing. List it among the bases, in any position.

    ``test_cfg`` configures it. Override ``postproc_decode`` for a box coding of your own.
    """

    postproc_kind = Dense
    _bbox_post_process = plugin_method(FINISH)

    if MMDET2:
        simple_test = plugin_method('simple_test')
        get_bboxes = plugin_method('get_bboxes')
        _get_bboxes_single = plugin_method('_get_bboxes_single')
        onnx_export = plugin_method('onnx_export')

        def aug_test(self, feats: Any, img_metas: Any, rescale: bool = False) -> list[tuple]:
            return self.aug_test_bboxes(feats, img_metas, rescale=rescale)

        def aug_test_bboxes(self, feats: Any, img_metas: Any, rescale: bool = False) -> list[tuple]:
            return merge_dense_views(HeadOptions(self), feats, img_metas, rescale)

    else:
        predict = plugin_method('predict')
        predict_by_feat = plugin_method('predict_by_feat')
        _predict_by_feat_single = plugin_method('_predict_by_feat_single')
        _bbox_mask_post_process = plugin_method(FINISH_MASKS)
