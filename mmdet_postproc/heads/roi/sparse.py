"""Sparse R-CNN and QueryInst, whose RoI head does not post-process through a box head.

The stock method runs the refinement stages and the top-k selection together, so both are redone
here.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Mapping, Sequence

import torch
from torch import Tensor, nn

from ...stack import MMDET2
from .. import compatibility
from ..calls import Meta
from ..head_options import HeadOptions
from .box_mixin import last_box_head

if TYPE_CHECKING:
    from mmengine.structures import InstanceData

if MMDET2:
    from mmdet.core import bbox2result, bbox2roi
else:
    from mmdet.structures.bbox import bbox2roi

_BOXES = 'detach_proposal_list' if MMDET2 else 'detached_proposals'


def predict_sparse(head: nn.Module, hook: str, args: tuple, kwargs: dict[str, Any]) -> list:
    exporter, processor = compatibility.exporter(), HeadOptions(last_box_head(head))
    if exporter is not None:
        reasons = ['Sparse R-CNN (its RoI head does not post-process through a box head)']
        compatibility.require_exportable(processor, processor.cfg(), exporter, reasons)
        return getattr(head.postproc_stock(), hook)(*args, **kwargs)
    return (_simple_test if MMDET2 else _predict_bbox)(head, *args, **kwargs)


def _last_stage(
    head: nn.Module,
    x: Sequence[Tensor],
    boxes: Sequence[Tensor],
    features: Tensor,
    metas: Sequence[Meta],
) -> tuple[dict[str, Tensor], Tensor]:
    """Run all refinement stages. Return the last one's outputs, and its boxes as RoIs."""
    state = {_BOXES: list(boxes), 'object_feats': features}
    for stage in range(head.num_stages):
        state = head._bbox_forward(stage, x, bbox2roi(state[_BOXES]), state['object_feats'], metas)
    return state, bbox2roi(state[_BOXES])


def _predict_bbox(
    head: nn.Module,
    x: Sequence[Tensor],
    batch_img_metas: Sequence[Meta],
    rpn_results_list: Sequence[InstanceData],
    rcnn_test_cfg: Mapping[str, Any] | None,
    rescale: bool = False,
) -> list[InstanceData]:
    metas, cfg = batch_img_metas, rcnn_test_cfg or head.test_cfg
    if not any(map(len, rpn_results_list)):
        return head.postproc_stock().predict_bbox(x, metas, rpn_results_list, cfg, rescale)
    features = torch.stack([proposals.features for proposals in rpn_results_list])
    state, rois = _last_stage(
        head, x, [proposals.bboxes for proposals in rpn_results_list], features, metas
    )
    outputs = rois.chunk(len(metas)), state['cls_score'].unbind(), [None] * len(metas)
    batch = last_box_head(head).predict_by_feat(*outputs, metas, cfg, rescale)
    for image, result in enumerate(batch if head.with_mask else ()):
        # `predict_mask` removes these again. They have a row per query, not per detection.
        result.set_field(state[_BOXES][image], 'proposals')
        result.set_field(state['attn_feats'][image], 'attn_feats')
    return batch


def _simple_test(
    head: nn.Module,
    x: Sequence[Tensor],
    proposal_boxes: Tensor,
    proposal_features: Tensor,
    img_metas: Sequence[Meta],
    imgs_whwh: Tensor,
    rescale: bool = False,
) -> list:
    if not any(map(len, proposal_boxes)):
        rest = img_metas, imgs_whwh, rescale
        return head.postproc_stock().simple_test(x, proposal_boxes, proposal_features, *rest)
    state, rois = _last_stage(head, x, proposal_boxes, proposal_features, img_metas)
    box_head, batch, masks = last_box_head(head), [], None
    if head.with_mask:
        masks = head._mask_forward(head.num_stages - 1, x, rois, state['attn_feats'])['mask_pred']
        masks = masks.reshape(len(img_metas), -1, 1, *masks.shape[-2:])
    for image, (image_rois, meta) in enumerate(zip(rois.chunk(len(img_metas)), img_metas)):
        scale, logits = meta['scale_factor'], state['cls_score'][image]
        dets, labels, *pairs = box_head.get_bboxes(
            image_rois, logits, None, meta['img_shape'], scale, rescale, head.test_cfg
        )
        by_class = bbox2result(dets, labels, box_head.num_classes)
        if masks is not None and len(dets) == 0:
            by_class = by_class, [[] for _ in by_class]
        elif masks is not None:
            boxes = dets[:, :4] * dets.new_tensor(scale) if rescale else dets[:, :4]
            kept_masks = masks[image, pairs[0]].expand(-1, box_head.num_classes, -1, -1)
            settings = labels, head.test_cfg, meta['ori_shape'], scale, rescale
            by_class = by_class, head.mask_head[-1].get_seg_masks(kept_masks, boxes, *settings)
        batch.append(by_class)
    return batch
