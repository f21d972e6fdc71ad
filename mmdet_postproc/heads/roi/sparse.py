"""Sparse R-CNN and QueryInst, whose RoI head asks no box head for the detections.

Their stock method runs the stages and takes the best pairs in one piece, so the stages run here.
"""

from __future__ import annotations

from typing import Any

import torch

from ...stack import MMDET2
from .. import compatibility
from ..head_options import HeadOptions
from .box_mixin import last_box_head

if MMDET2:
    from mmdet.core import bbox2result, bbox2roi
else:
    from mmdet.structures.bbox import bbox2roi

_BOXES = 'detach_proposal_list' if MMDET2 else 'detached_proposals'


def predict_sparse(head: Any, hook: str, args: tuple, kwargs: dict[str, Any]) -> Any:
    exporter, processor = compatibility.exporter(), HeadOptions(last_box_head(head))
    if exporter is not None:
        reasons = ['Sparse R-CNN (its RoI head asks no box head for the detections)']
        compatibility.require_exportable(processor, processor.cfg(), exporter, reasons)
        return getattr(head.postproc_stock(), hook)(*args, **kwargs)
    return (_simple_test if MMDET2 else _predict_bbox)(head, *args, **kwargs)


def _last_stage(head: Any, x: Any, boxes: Any, features: Any, metas: Any) -> tuple[Any, Any]:
    """What the last stage returns, and its boxes as RoIs."""
    state = {_BOXES: list(boxes), 'object_feats': features}
    for stage in range(head.num_stages):
        state = head._bbox_forward(stage, x, bbox2roi(state[_BOXES]), state['object_feats'], metas)
    return state, bbox2roi(state[_BOXES])


def _predict_bbox(
    head: Any,
    x: Any,
    batch_img_metas: Any,
    rpn_results_list: Any,
    rcnn_test_cfg: Any,
    rescale: bool = False,
) -> list[Any]:
    metas, cfg = batch_img_metas, rcnn_test_cfg or head.test_cfg
    if not any(map(len, rpn_results_list)):
        return head.postproc_stock().predict_bbox(x, metas, rpn_results_list, cfg, rescale)
    features = torch.stack([proposals.features for proposals in rpn_results_list])
    state, rois = _last_stage(head, x, [own.bboxes for own in rpn_results_list], features, metas)
    outputs = rois.chunk(len(metas)), state['cls_score'].unbind(), [None] * len(metas)
    batch = last_box_head(head).predict_by_feat(*outputs, metas, cfg, rescale)
    for image, found in enumerate(batch if head.with_mask else ()):
        # `predict_mask` takes these off again. They have a row for each query, not for each box.
        found.set_field(state[_BOXES][image], 'proposals')
        found.set_field(state['attn_feats'][image], 'attn_feats')
    return batch


def _simple_test(
    head: Any,
    x: Any,
    proposal_boxes: Any,
    proposal_features: Any,
    img_metas: Any,
    imgs_whwh: Any,
    rescale: bool = False,
) -> list[Any]:
    if not any(map(len, proposal_boxes)):
        rest = img_metas, imgs_whwh, rescale
        return head.postproc_stock().simple_test(x, proposal_boxes, proposal_features, *rest)
    state, rois = _last_stage(head, x, proposal_boxes, proposal_features, img_metas)
    box_head, batch, masks = last_box_head(head), [], None
    if head.with_mask:
        masks = head._mask_forward(head.num_stages - 1, x, rois, state['attn_feats'])['mask_pred']
        masks = masks.reshape(len(img_metas), -1, 1, *masks.shape[-2:])
    for image, (own, meta) in enumerate(zip(rois.chunk(len(img_metas)), img_metas)):
        scale, logits = meta['scale_factor'], state['cls_score'][image]
        dets, labels, *pairs = box_head.get_bboxes(
            own, logits, None, meta['img_shape'], scale, rescale, head.test_cfg
        )
        by_class = bbox2result(dets, labels, box_head.num_classes)
        if masks is not None and len(dets) == 0:
            by_class = by_class, [[] for _ in by_class]
        elif masks is not None:
            boxes = dets[:, :4] * dets.new_tensor(scale) if rescale else dets[:, :4]
            chosen = masks[image, pairs[0]].expand(-1, box_head.num_classes, -1, -1)
            how = labels, head.test_cfg, meta['ori_shape'], scale, rescale
            by_class = by_class, head.mask_head[-1].get_seg_masks(chosen, boxes, *how)
        batch.append(by_class)
    return batch
