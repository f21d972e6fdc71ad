"""``PostProcMixin`` with mmdet 3's hooks."""

from __future__ import annotations

import copy
from typing import Any, Callable, Mapping, Sequence

import numpy as np
import torch
from mmengine.structures import InstanceData
from torch import Tensor

from ...core.candidates import Candidates
from ...core.select import Outputs
from ...core.select.outputs import upload
from ...errors import InputError
from .. import context
from ..convert import as_batch, host_scores, to_host
from ..engine import Engine, hook
from ..own_selection import must_reach_plugin
from .boxes import like, rescaled
from .fields import extra_fields

Maps = Sequence[Tensor]
Meta = Mapping[str, Any]
#: Gives more per-box fields from an image's index and the (level, prior, label) of its boxes.
Carry = Callable[[int, np.ndarray], Mapping[str, Tensor]]


def _instances(fields: Mapping[str, Any]) -> InstanceData:
    """``InstanceData(**fields)``, less its checks of the lengths, which are slow."""
    results = InstanceData()
    vars(results).update(fields)
    results._data_fields.update(fields)
    return results


class PostProcMixin(Engine):
    """Takes over a dense head's post-processing. List it among the bases, in any position.

    ``test_cfg`` configures it. Override ``postproc_decode`` for a box coding of your own.
    """

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        if not self._postproc_traits.shares_cfg:
            return super().predict(*args, **kwargs)
        with must_reach_plugin(self) as counts:
            results = super().predict(*args, **kwargs)
            counts.extend(map(len, results))
        return results

    @hook
    def predict_by_feat(
        self,
        cls_scores: Maps,
        bbox_preds: Maps,
        score_factors: Maps | None = None,
        batch_img_metas: Any = None,
        cfg: Any = None,
        rescale: bool = False,
        with_nms: bool = True,
    ) -> list[InstanceData]:
        if self._postproc_defers(cfg):
            maps = [cls_scores, bbox_preds, *([] if score_factors is None else [score_factors])]
            return super().predict_by_feat(
                *maps, batch_img_metas=batch_img_metas, cfg=cfg, rescale=rescale, with_nms=with_nms
            )
        if not self._postproc_overridden('_predict_by_feat_single'):
            outputs = self._postproc_outputs(cls_scores, bbox_preds, score_factors)
            return self._postproc_predict(outputs, batch_img_metas, cfg, rescale, with_nms)
        images = self._postproc_images(cls_scores, bbox_preds, score_factors, batch_img_metas)
        names = ('cls_score_list', 'bbox_pred_list', 'score_factor_list', 'mlvl_priors', 'img_meta')
        rest = dict(cfg=cfg, rescale=rescale, with_nms=with_nms)
        return [self._predict_by_feat_single(**dict(zip(names, i)), **rest) for i in images]

    @hook
    def _predict_by_feat_single(
        self,
        cls_score_list: Maps,
        bbox_pred_list: Maps,
        score_factor_list: Sequence[Tensor | None],
        mlvl_priors: Sequence[Any],
        img_meta: Meta,
        cfg: Any = None,
        rescale: bool = False,
        with_nms: bool = True,
    ) -> InstanceData:
        maps = (cls_score_list, bbox_pred_list, score_factor_list)
        if self._postproc_defers(cfg):
            return super()._predict_by_feat_single(
                *maps, mlvl_priors, img_meta, cfg, rescale, with_nms
            )
        outputs = self._postproc_outputs(*(as_batch(levels or ()) for levels in maps))
        return self._postproc_predict(outputs, [img_meta], cfg, rescale, with_nms, mlvl_priors)[0]

    @hook
    def _bbox_post_process(
        self,
        results: InstanceData,
        cfg: Any,
        rescale: bool = False,
        with_nms: bool = True,
        img_meta: Meta | None = None,
    ) -> InstanceData:
        if self._postproc_defers(cfg):
            return super()._bbox_post_process(results, cfg, rescale, with_nms, img_meta)
        factors, device = results.get('score_factors'), results.scores.device
        boxes, sizes = rescaled(results.bboxes, img_meta, rescale)
        candidates = Candidates(
            boxes,
            host_scores(results.scores),
            to_host(results.labels, torch.int64),
            None if factors is None else to_host(factors),
            sizes,
        )
        options = self.postproc_options(cfg, factors is not None)
        ours = context.selected_by_plugin.get()
        kept = self._postproc_run(candidates, options, with_nms, device, ours)
        results = results[upload(kept.rows, device)] if len(results) else results.new()
        results.pop('score_factors', None)
        results.bboxes = like(results.bboxes, kept.boxes, device)
        results.scores = upload(kept.scores, device)
        return results

    def _postproc_own_activation(self) -> Any:
        loss: Any = getattr(self, 'loss_cls', None)  # mmdet 3.3.0's SSDHead has none
        if getattr(loss, 'custom_cls_channels', False):
            return loss.get_activation
        return super()._postproc_own_activation()

    def _postproc_predict(
        self,
        outputs: Outputs,
        metas: Sequence[Meta],
        cfg: Any,
        rescale: bool,
        with_nms: bool,
        priors: Sequence[Any] | None = None,
        carry: Carry | None = None,
        finish: Callable[..., InstanceData] | None = None,
    ) -> list[InstanceData]:
        """Predict a batch. ``finish`` stands in for ``_bbox_post_process``, and takes the index of
        the image first. Where neither is a user's, the candidates never become tensors."""
        if finish is None and self._postproc_overridden('_bbox_post_process'):
            finish = self._postproc_call_hook
        device, batch = outputs.cls.levels[0].device, []
        for image, (found, options) in enumerate(
            self._postproc_select(outputs, metas, cfg, priors)
        ):
            meta, places, labels = metas[image], found.places, found.labels
            if finish is None:
                boxes, sizes = rescaled(found.boxes, meta, rescale)
                candidates = Candidates(boxes, found.scores, labels, found.factors, sizes)
                kept = self._postproc_run(candidates, options, with_nms, device, True)
                fields = {'bboxes': like(found.boxes, kept.boxes, device)}
                arrays = {'scores': kept.scores, 'labels': kept.labels}
                places = places[kept.rows] if carry or options.extra_fields else places
            else:
                fields = {'bboxes': found.boxes.to(device)}
                arrays = {'scores': found.scores, 'labels': labels}
                if found.factors is not None:
                    arrays['score_factors'] = found.factors
            fields.update({name: upload(array, device) for name, array in arrays.items()})
            fields.update(extra_fields(options.extra_fields, outputs, image, places))
            results = _instances({**fields, **carry(image, places)} if carry else fields)
            if finish is not None:
                with context.setting(context.selected_by_plugin, True):
                    results = finish(
                        image,
                        results=results,
                        cfg=copy.deepcopy(self.test_cfg if cfg is None else cfg),
                        rescale=rescale,
                        with_nms=with_nms,
                        img_meta=meta,
                    )
            batch.append(results)
        return batch

    def _postproc_call_hook(self, image: int, **arguments: Any) -> InstanceData:
        results = self._bbox_post_process(**arguments)
        if 'score_factors' in results:  # as in an override that was written for stock YOLOX
            raise InputError(
                f'{type(self).__name__}._bbox_post_process left results.score_factors unfused: '
                'let it call super(), or pop that field and multiply the scores by it'
            )
        return results
