"""The mmdet 2 heads whose prediction methods have signatures of their own."""

from __future__ import annotations

from typing import Any, ClassVar, Mapping

from .. import families
from ..convert import as_batch
from ..engine import hook
from ..lineage import layer_for
from .mixin import Maps, PostProcMixin


@layer_for('PAAHead')
class PAA(families.PAA, PostProcMixin):
    @hook
    def _bbox_post_process(self, *args: Any, **kwargs: Any) -> tuple:
        # When mmdet's own PAA code runs, it calls this hook with arguments of its own.
        if self._postproc_defers(None):
            return self._postproc_stock()._bbox_post_process(*args, **kwargs)
        return super()._bbox_post_process(*args, **kwargs)


@layer_for('YOLOXHead')
class YOLOX(families.YOLOX, PostProcMixin):
    def get_bboxes(  # type: ignore[override]
        self,
        cls_scores: Maps,
        bbox_preds: Maps,
        objectnesses: Maps,
        img_metas: Any = None,
        cfg: Any = None,
        rescale: bool = False,
        with_nms: bool = True,
    ) -> list[tuple]:
        return super().get_bboxes(
            cls_scores, bbox_preds, objectnesses, img_metas, cfg, rescale, with_nms
        )


@layer_for('YOLOV3Head')
class YOLOV3(families.YOLOV3, PostProcMixin):
    # The stock head never reads nms_pre, although its configs set it. Ranking each level by the
    # final score applies the limit and still leaves the stock head's best detections.
    postproc_defaults: ClassVar[Mapping[str, Any]] = dict(topk_on='fused', topk_scope='level')

    def get_bboxes(  # type: ignore[override]
        self,
        pred_maps: Maps,
        img_metas: Any,
        cfg: Any = None,
        rescale: bool = False,
        with_nms: bool = True,
    ) -> list[tuple]:
        rest = (img_metas, cfg, rescale, with_nms)
        if self._postproc_defers(cfg):
            return self._postproc_stock().get_bboxes(pred_maps, *rest)
        outputs = self._postproc_packed(pred_maps)
        if self._postproc_overridden('_get_bboxes_single'):
            cls_maps, pred_maps, factor_maps = outputs.separate_maps()
            return super().get_bboxes(cls_maps, pred_maps, factor_maps, *rest)
        return self._postproc_predict(outputs, *rest)


@layer_for('SABLRetinaHead')
class SABL(families.SABL, PostProcMixin):
    def get_bboxes(  # type: ignore[override]
        self,
        cls_scores: Maps,
        bbox_preds: Any,
        img_metas: Any,
        cfg: Any = None,
        rescale: bool = False,
        with_nms: bool = True,
    ) -> list[tuple]:
        if self._postproc_defers(cfg) or self._postproc_overridden('_get_bboxes_single'):
            if not with_nms:
                raise ValueError("with_nms=False cannot pass through SABL's _get_bboxes_single")
            return self._postproc_stock().get_bboxes(
                cls_scores, bbox_preds, img_metas, cfg, rescale
            )
        outputs = self._postproc_buckets(cls_scores, bbox_preds)
        return self._postproc_predict(outputs, img_metas, cfg, rescale, with_nms)

    @hook
    def _get_bboxes_single(
        self,
        cls_scores: Maps,
        bbox_cls_preds: Maps,
        bbox_reg_preds: Maps,
        mlvl_anchors: Maps,
        img_shape: Any,
        scale_factor: Any,
        cfg: Any,
        rescale: bool = False,
    ) -> tuple:
        maps = (cls_scores, bbox_cls_preds, bbox_reg_preds)
        if self._postproc_defers(cfg):
            return self._postproc_stock()._get_bboxes_single(
                *maps, mlvl_anchors, img_shape, scale_factor, cfg, rescale
            )
        cls_maps, *buckets = map(as_batch, maps)
        outputs = self._postproc_buckets(cls_maps, zip(*buckets))
        meta = dict(img_shape=img_shape, scale_factor=scale_factor)
        return self._postproc_predict(outputs, [meta], cfg, rescale, True, mlvl_anchors)[0]
