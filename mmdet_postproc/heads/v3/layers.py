"""The mmdet 3 heads whose prediction methods have signatures of their own."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor

from ...core.select import CPU, Field, Outputs
from ...core.select.outputs import upload
from .. import families
from ..convert import as_batch
from ..engine import hook
from ..lineage import layer_for
from ..priors import priors_for
from .mixin import Maps, Meta, PostProcMixin

_MASKS_AT_ONCE = 8


class _OwnSignatures(PostProcMixin):
    def _postproc_stock_loop(self, cfg: Any) -> bool:
        """Whether the stock method should go through the batch, calling the hook for each image."""
        return self._postproc_defers(cfg) or self._postproc_overridden('_predict_by_feat_single')

    def _postproc_points(self, outputs: Outputs, places: np.ndarray) -> Tensor:
        """x, y and the two strides of each place."""
        priors = priors_for(self.prior_generator, outputs, None)
        points = np.concatenate((priors.at(places).numpy(), priors.strides[places[:, 0]]), 1)
        return upload(points, outputs.cls.levels[0].device)


@layer_for('YOLOXHead')
class YOLOX(families.YOLOX, PostProcMixin):
    def predict_by_feat(
        self,
        cls_scores: Maps,
        bbox_preds: Maps,
        objectnesses: Maps,
        batch_img_metas: Any = None,
        cfg: Any = None,
        rescale: bool = False,
        with_nms: bool = True,
    ) -> list[InstanceData]:
        return super().predict_by_feat(
            cls_scores, bbox_preds, objectnesses, batch_img_metas, cfg, rescale, with_nms
        )


@layer_for('YOLOV3Head')
class YOLOV3(families.YOLOV3, _OwnSignatures):
    @hook
    def predict_by_feat(
        self,
        pred_maps: Maps,
        batch_img_metas: Any,
        cfg: Any = None,
        rescale: bool = False,
        with_nms: bool = True,
    ) -> list[InstanceData]:
        rest = (batch_img_metas, cfg, rescale, with_nms)
        if self._postproc_defers(cfg):
            return self._postproc_stock().predict_by_feat(pred_maps, *rest)
        outputs = self._postproc_packed(pred_maps)
        if self._postproc_overridden('_predict_by_feat_single'):
            return super().predict_by_feat(*outputs.separate_maps(), *rest)
        return self._postproc_predict(outputs, *rest)


@layer_for('SABLRetinaHead')
class SABL(families.SABL, _OwnSignatures):
    @hook
    def predict_by_feat(
        self,
        cls_scores: Maps,
        bbox_preds: Any,
        batch_img_metas: Any,
        cfg: Any = None,
        rescale: bool = False,
        with_nms: bool = True,
    ) -> list[InstanceData]:
        rest = (batch_img_metas, cfg, rescale, with_nms)
        if self._postproc_stock_loop(cfg):
            return self._postproc_stock().predict_by_feat(cls_scores, bbox_preds, *rest)
        return self._postproc_predict(self._postproc_buckets(cls_scores, bbox_preds), *rest)

    @hook
    def _predict_by_feat_single(
        self,
        cls_scores: Maps,
        bbox_cls_preds: Maps,
        bbox_reg_preds: Maps,
        mlvl_anchors: Maps,
        img_meta: Meta,
        cfg: Any,
        rescale: bool = False,
        with_nms: bool = True,
    ) -> InstanceData:
        maps, rest = (cls_scores, bbox_cls_preds, bbox_reg_preds), (cfg, rescale, with_nms)
        if self._postproc_defers(cfg):
            stock = self._postproc_stock()
            return stock._predict_by_feat_single(*maps, mlvl_anchors, img_meta, *rest)
        cls_maps, *buckets = map(as_batch, maps)
        outputs = self._postproc_buckets(cls_maps, zip(*buckets))
        return self._postproc_predict(outputs, [img_meta], *rest, mlvl_anchors)[0]


@layer_for('CondInstBboxHead')
class CondInst(_OwnSignatures):
    @hook
    def predict_by_feat(
        self,
        cls_scores: Maps,
        bbox_preds: Maps,
        score_factors: Maps | None = None,
        param_preds: Any = None,
        batch_img_metas: Any = None,
        cfg: Any = None,
        rescale: bool = False,
        with_nms: bool = True,
    ) -> list[InstanceData]:
        maps = (cls_scores, bbox_preds, score_factors, param_preds)
        rest = (batch_img_metas, cfg, rescale, with_nms)
        if self._postproc_stock_loop(cfg):
            return self._postproc_stock().predict_by_feat(*maps, *rest)
        return self._postproc_with_params(maps, rest, None)

    @hook
    def _predict_by_feat_single(
        self,
        cls_score_list: Maps,
        bbox_pred_list: Maps,
        score_factor_list: Maps,
        param_pred_list: Maps,
        mlvl_points: Maps,
        mlvl_strides: Maps,
        img_meta: Meta,
        cfg: Any,
        rescale: bool = False,
        with_nms: bool = True,
    ) -> InstanceData:
        maps = (cls_score_list, bbox_pred_list, score_factor_list, param_pred_list)
        if self._postproc_defers(cfg):
            return self._postproc_stock()._predict_by_feat_single(
                *maps, mlvl_points, mlvl_strides, img_meta, cfg, rescale, with_nms
            )
        rest = ([img_meta], cfg, rescale, with_nms)
        return self._postproc_with_params(tuple(map(as_batch, maps)), rest, mlvl_points)[0]

    def _postproc_with_params(
        self, maps: tuple, rest: tuple[Any, Any, bool, bool], priors: Maps | None
    ) -> list[InstanceData]:
        outputs = self._postproc_outputs(*maps[:3])

        def carry(image: int, places: np.ndarray) -> dict[str, Tensor]:
            points = self._postproc_points(outputs, places)
            params = outputs.rows(Field(maps[3]), image, places)
            return dict(param_preds=params, points=points[:, :2], strides=points[:, 2])

        return self._postproc_predict(outputs, *rest, priors, carry)


@layer_for('RTMDetInsHead')
class RTMDetIns(_OwnSignatures):
    @hook
    def predict_by_feat(
        self,
        cls_scores: Maps,
        bbox_preds: Maps,
        kernel_preds: Maps,
        mask_feat: Tensor,
        score_factors: Maps | None = None,
        batch_img_metas: Any = None,
        cfg: Any = None,
        rescale: bool = False,
        with_nms: bool = True,
    ) -> list[InstanceData]:
        maps, rest = (
            (cls_scores, bbox_preds, kernel_preds),
            (batch_img_metas, cfg, rescale, with_nms),
        )
        if self._postproc_stock_loop(cfg):
            return self._postproc_stock().predict_by_feat(*maps, mask_feat, score_factors, *rest)
        return self._postproc_with_masks((*maps, score_factors), mask_feat, rest, None)

    @hook
    def _predict_by_feat_single(
        self,
        cls_score_list: Maps,
        bbox_pred_list: Maps,
        kernel_pred_list: Maps,
        mask_feat: Tensor,
        score_factor_list: Maps,
        mlvl_priors: Maps,
        img_meta: Meta,
        cfg: Any,
        rescale: bool = False,
        with_nms: bool = True,
    ) -> InstanceData:
        maps = (cls_score_list, bbox_pred_list, kernel_pred_list)
        if self._postproc_defers(cfg):
            return self._postproc_stock()._predict_by_feat_single(
                *maps, mask_feat, score_factor_list, mlvl_priors, img_meta, cfg, rescale, with_nms
            )
        batch = tuple(map(as_batch, (*maps, score_factor_list)))
        rest, points = ([img_meta], cfg, rescale, with_nms), [p[:, :2] for p in mlvl_priors]
        return self._postproc_with_masks(batch, mask_feat[None], rest, points)[0]

    @hook
    def _bbox_mask_post_process(
        self,
        results: InstanceData,
        mask_feat: Tensor,
        cfg: Any,
        rescale: bool = False,
        with_nms: bool = True,
        img_meta: Meta | None = None,
    ) -> InstanceData:
        if self._postproc_defers(cfg):
            return self._postproc_stock()._bbox_mask_post_process(
                results, mask_feat, cfg, rescale, with_nms, img_meta
            )
        kept = self._bbox_post_process(results, cfg, rescale, with_nms, img_meta)
        return self._postproc_add_masks(kept, mask_feat, cfg, rescale, img_meta)

    def _postproc_add_masks(
        self, kept: InstanceData, mask_feat: Tensor, cfg: Any, rescale: bool, meta: Meta | None
    ) -> InstanceData:
        """Let the stock method draw the masks, with nothing left for it to suppress or reorder."""
        count, device, mask_feat = len(kept), mask_feat.device, mask_feat.float()
        in_order = InstanceData(
            bboxes=torch.zeros(count, 4, device=device),
            scores=torch.arange(count, 0, -1, device=device).float(),
            labels=kept.labels,
            kernels=kept.kernels.float(),
            priors=kept.priors,
        )
        threshold = (self.test_cfg if cfg is None else cfg)['mask_thr_binary']
        masks_only = ConfigDict(nms=None, max_per_img=count, mask_thr_binary=threshold)
        draw = self._postproc_stock()._bbox_mask_post_process
        # A few at a time, the full-size float masks stay in the CPU's cache, which halves the time.
        step = _MASKS_AT_ONCE if device == CPU else max(count, 1)
        parts = [in_order[start : start + step] for start in range(0, count, step)] or [in_order]
        drawn = [draw(part, mask_feat, masks_only, rescale, True, meta) for part in parts]
        kept.masks = torch.cat([part.masks for part in drawn])
        return kept

    def _postproc_with_masks(
        self,
        maps: tuple,
        mask_feats: Tensor,
        rest: tuple[Any, Any, bool, bool],
        priors: Maps | None,
    ) -> list[InstanceData]:
        cls_maps, pred_maps, kernel_maps, factor_maps = maps
        metas, cfg, rescale, with_nms = rest
        if not with_nms:
            raise ValueError(
                'RTMDet-Ins needs with_nms=True: it would draw a mask for every candidate'
            )
        outputs = self._postproc_outputs(cls_maps, pred_maps, factor_maps)

        def carry(image: int, places: np.ndarray) -> dict[str, Tensor]:
            kernels = outputs.rows(Field(kernel_maps), image, places)
            return dict(priors=self._postproc_points(outputs, places), kernels=kernels)

        def finish(image: int, **arguments: Any) -> InstanceData:
            return self._bbox_mask_post_process(mask_feat=mask_feats[image], **arguments)

        if self._postproc_overridden('_bbox_mask_post_process'):
            return self._postproc_predict(outputs, *rest, priors, carry, finish)
        batch = self._postproc_predict(outputs, *rest, priors, carry)
        return [
            self._postproc_add_masks(kept, mask_feat, cfg, rescale, meta)
            for kept, mask_feat, meta in zip(batch, mask_feats, metas)
        ]
