"""``PostProcMixin``."""

from __future__ import annotations

from typing import Sequence

from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from torch import Tensor

from ...stack import MMDET2
from ..bases import MixinMeta
from ..calls import Meta
from ..declarations import Declarations
from ..dispatch import plugin_method
from ..head_options import HeadOptions
from ..hooks import FINISH, FINISH_MASKS
from . import families  # noqa: F401  (importing registers the families)
from .base import Dense

if MMDET2:
    from ...views.mmdet2 import merge_dense_views


class PostProcMixin(BaseDenseHead, Declarations, metaclass=MixinMeta):
    """Replaces a dense head's post-processing. List it among the bases, in any position.

    It takes no constructor arguments: ``test_cfg`` configures it. Override ``postproc_decode`` for
    a custom box coding. See ``Declarations`` for that method and the class attributes.
    """

    postproc_kind = Dense
    _bbox_post_process = plugin_method(FINISH)

    if MMDET2:
        simple_test = plugin_method('simple_test')
        get_bboxes = plugin_method('get_bboxes')
        _get_bboxes_single = plugin_method('_get_bboxes_single')
        onnx_export = plugin_method('onnx_export')

        def aug_test(
            self,
            feats: Sequence[Sequence[Tensor]],
            img_metas: Sequence[Sequence[Meta]],
            rescale: bool = False,
        ) -> list[tuple]:
            return self.aug_test_bboxes(feats, img_metas, rescale=rescale)

        def aug_test_bboxes(
            self,
            feats: Sequence[Sequence[Tensor]],
            img_metas: Sequence[Sequence[Meta]],
            rescale: bool = False,
        ) -> list[tuple]:
            return merge_dense_views(HeadOptions(self), feats, img_metas, rescale)

    else:
        predict = plugin_method('predict')
        predict_by_feat = plugin_method('predict_by_feat')
        _predict_by_feat_single = plugin_method('_predict_by_feat_single')
        _bbox_mask_post_process = plugin_method(FINISH_MASKS)
