"""``PostProcMixin`` with mmdet 2's hooks."""

from __future__ import annotations

from typing import Any, ClassVar, Mapping, Sequence

import numpy as np
import torch
from mmdet.core import bbox_mapping_back
from torch import Tensor

from ...core import pipeline
from ...core.candidates import Candidates, Detections
from ...core.options import Options, ViewPlan, cached, plan_views
from ...core.select import Outputs
from ...core.select.outputs import upload
from .. import context, export
from ..convert import as_batch, host_scores, pooled_views, to_host
from ..engine import Engine, Found, hook
from ..own_selection import must_reach_plugin

Maps = Sequence[Tensor]
Meta = Mapping[str, Any]


class PostProcMixin(Engine):
    """Takes over a dense head's post-processing. List it among the bases, in any position.

    ``test_cfg`` configures it. Override ``postproc_decode`` for a box coding of your own.
    """

    _postproc_stack_traits: ClassVar[Mapping[str, Any]] = dict(
        drops_empty_boxes=False, has_fields=False, has_tta_cfg=True
    )

    def simple_test(self, *args: Any, **kwargs: Any) -> Any:
        if not self._postproc_traits.shares_cfg:
            return super().simple_test(*args, **kwargs)
        with must_reach_plugin(self) as counts:
            results = super().simple_test(*args, **kwargs)
            counts.extend(len(result[0]) for result in results)
        return results

    def get_bboxes(
        self,
        cls_scores: Maps,
        bbox_preds: Maps,
        score_factors: Maps | None = None,
        img_metas: Any = None,
        cfg: Any = None,
        rescale: bool = False,
        with_nms: bool = True,
        **kwargs: Any,
    ) -> list[tuple]:
        if self._postproc_defers(cfg):
            maps = [cls_scores, bbox_preds, *([] if score_factors is None else [score_factors])]
            return super().get_bboxes(
                *maps, img_metas=img_metas, cfg=cfg, rescale=rescale, with_nms=with_nms, **kwargs
            )
        rest = (cfg, rescale, with_nms)
        if not self._postproc_overridden('_get_bboxes_single'):
            outputs = self._postproc_outputs(cls_scores, bbox_preds, score_factors)
            return self._postproc_predict(outputs, img_metas, *rest, **kwargs)
        images = self._postproc_images(cls_scores, bbox_preds, score_factors, img_metas)
        return [self._get_bboxes_single(*image, *rest, **kwargs) for image in images]

    @hook
    def _get_bboxes_single(
        self,
        cls_score_list: Maps,
        bbox_pred_list: Maps,
        score_factor_list: Sequence[Tensor | None],
        mlvl_priors: Maps,
        img_meta: Meta,
        cfg: Any,
        rescale: bool = False,
        with_nms: bool = True,
        **kwargs: Any,
    ) -> tuple:
        maps, rest = (cls_score_list, bbox_pred_list, score_factor_list), (cfg, rescale, with_nms)
        if self._postproc_defers(cfg):
            return super()._get_bboxes_single(*maps, mlvl_priors, img_meta, *rest, **kwargs)
        outputs = self._postproc_outputs(*(as_batch(levels or ()) for levels in maps))
        return self._postproc_predict(outputs, [img_meta], *rest, mlvl_priors, **kwargs)[0]

    @hook
    def _bbox_post_process(
        self,
        mlvl_scores: Maps,
        mlvl_labels: Maps,
        mlvl_bboxes: Maps,
        scale_factor: Any,
        cfg: Any,
        rescale: bool = False,
        with_nms: bool = True,
        mlvl_score_factors: Maps | None = None,
        **kwargs: Any,
    ) -> tuple:
        if self._postproc_defers(cfg):
            found, rest = (mlvl_scores, mlvl_labels, mlvl_bboxes), (cfg, rescale, with_nms)
            return super()._bbox_post_process(
                *found, scale_factor, *rest, mlvl_score_factors, **kwargs
            )
        scores = host_scores(torch.cat(list(mlvl_scores)))
        factors = to_host(torch.cat(list(mlvl_score_factors))) if mlvl_score_factors else None
        boxes = _rescaled(torch.cat(list(mlvl_bboxes)), scale_factor, rescale)
        labels = to_host(torch.cat(list(mlvl_labels)), torch.int64)
        options, device = self.postproc_options(cfg, factors is not None), mlvl_scores[0].device
        candidates, ours = (
            Candidates(boxes, scores, labels, factors),
            context.selected_by_plugin.get(),
        )
        return _packed(
            self._postproc_run(candidates, options, with_nms, device, ours), with_nms, device
        )

    def aug_test(self, feats: Any, img_metas: Any, rescale: bool = False) -> list[tuple]:
        return self.aug_test_bboxes(feats, img_metas, rescale=rescale)

    def aug_test_bboxes(self, feats: Any, img_metas: Any, rescale: bool = False) -> list[tuple]:
        """Merge the views of one image as ``test_cfg.tta_cfg`` says."""
        plan, views = self._postproc_view_plan(self.test_cfg), []
        with context.setting(context.view, context.View(self, plan.each)):
            for features, (meta,) in zip(feats, img_metas):
                dets, labels = self.simple_test_bboxes(features, [meta])[0]
                geometry = (
                    meta[k] for k in ('img_shape', 'scale_factor', 'flip', 'flip_direction')
                )
                views.append((bbox_mapping_back(dets[:, :4], *geometry), dets[:, 4], labels))
        device = views[0][0].device
        kept = pipeline.run(pooled_views(views), plan.merged, True, [1.0] * len(views), device)
        if not rescale:
            scale = np.asarray(img_metas[0][0]['scale_factor'], np.float32)
            kept = kept._replace(boxes=kept.boxes * scale)
        return [_packed(kept, True, device)]

    def onnx_export(self, *args: Any, **kwargs: Any) -> Any:
        export.require_stock(self.postproc_options(), hard_nms_only=True)
        return super().onnx_export(*args, **kwargs)

    def postproc_options(self, cfg: Any = None, has_factor: bool | None = None) -> Options:
        options = super().postproc_options(cfg, has_factor)
        cfg = getattr(self, 'test_cfg', None) if cfg is None else cfg
        if cfg is not None and 'tta_cfg' in cfg:
            self._postproc_view_plan(cfg)
        return options

    def _postproc_view_plan(self, cfg: Any) -> ViewPlan:
        configs = (cfg, cfg.get('tta_cfg'))
        return cached(plan_views, configs, self.postproc_traits(), 'test_cfg.tta_cfg')

    def _postproc_predict(
        self,
        outputs: Outputs,
        metas: Sequence[Meta],
        cfg: Any,
        rescale: bool,
        with_nms: bool,
        priors: Maps | None = None,
        **kwargs: Any,
    ) -> list[tuple]:
        device, batch = outputs.cls.levels[0].device, []
        through_hook = self._postproc_overridden('_bbox_post_process')
        for meta, (found, options) in zip(
            metas, self._postproc_select(outputs, metas, cfg, priors)
        ):
            if through_hook:
                *lists, factors = _by_level(found, len(outputs.cls.levels), device)
                rest = (self.test_cfg if cfg is None else cfg, rescale, with_nms, factors)
                with context.setting(context.selected_by_plugin, True):
                    batch.append(
                        self._bbox_post_process(*lists, meta['scale_factor'], *rest, **kwargs)
                    )
                continue
            boxes = _rescaled(found.boxes, meta.get('scale_factor'), rescale)
            candidates = Candidates(boxes, found.scores, found.labels, found.factors)
            kept = self._postproc_run(candidates, options, with_nms, device, True)
            batch.append(_packed(kept, with_nms, device))
        return batch


def _rescaled(boxes: Tensor, scale_factor: Any, rescale: bool) -> np.ndarray:
    if rescale and scale_factor is None:
        raise ValueError("rescale=True needs the image's scale_factor in its meta")
    return to_host(boxes) / np.asarray(scale_factor, np.float32) if rescale else to_host(boxes)


def _packed(kept: Detections, with_nms: bool, device: torch.device) -> tuple:
    if not with_nms:
        return tuple(upload(array, device) for array in kept[:3])
    dets = np.concatenate((kept.boxes, kept.scores[:, None]), 1)
    return upload(dets, device), upload(kept.labels, device)


def _by_level(found: Found, levels: int, device: torch.device) -> list[Any]:
    """Scores, labels, boxes and factors, each as a list with a tensor for each level."""
    counts = np.bincount(found.places[:, 0], minlength=levels).tolist()
    arrays = (found.scores, found.labels, to_host(found.boxes), found.factors)
    return [None if a is None else list(upload(a, device).split(counts)) for a in arrays]
