"""``PostProcMixin``."""

from __future__ import annotations

from typing import Any

from mmdet.models.dense_heads.base_dense_head import BaseDenseHead

from ...stack import MMDET2
from ..bases import Declarations, Mixing
from ..dialect import FINISH, FINISH_MASKS
from ..processor import PostProcessor, hand_over
from . import families  # noqa: F401  (defining them declares them)
from .base import Dense

if MMDET2:
    from ..v2.tta import merge_views


class PostProcMixin(BaseDenseHead, Declarations, metaclass=Mixing):
    """Takes over a dense head's post-processing. List it among the bases, in any position.

    ``test_cfg`` configures it. Override ``postproc_decode`` for a box coding of your own.
    """

    postproc_kind = Dense
    _bbox_post_process = hand_over(FINISH)

    if MMDET2:
        simple_test = hand_over('simple_test')
        get_bboxes = hand_over('get_bboxes')
        _get_bboxes_single = hand_over('_get_bboxes_single')
        onnx_export = hand_over('onnx_export')

        def aug_test(self, feats: Any, img_metas: Any, rescale: bool = False) -> list[tuple]:
            return self.aug_test_bboxes(feats, img_metas, rescale=rescale)

        def aug_test_bboxes(self, feats: Any, img_metas: Any, rescale: bool = False) -> list[tuple]:
            return merge_views(PostProcessor(self), feats, img_metas, rescale)

    else:
        predict = hand_over('predict')
        predict_by_feat = hand_over('predict_by_feat')
        _predict_by_feat_single = hand_over('_predict_by_feat_single')
        _bbox_mask_post_process = hand_over(FINISH_MASKS)
