"""Test-time augmentation on mmdet 2, where the head itself merges the views."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from mmdet.core import bbox2result, bbox_mapping, bbox_mapping_back

from ...errors import OptionError
from ..asking import Request, asking
from ..compatibility import beyond_stock
from ..processor import PostProcessor
from ..tensors import merged_views
from .results import packed


def merge_views(processor: PostProcessor, feats: Any, img_metas: Any, rescale: bool) -> list[tuple]:
    """Merge a dense head's views of one image as ``test_cfg.tta_cfg`` says."""
    head = processor.head

    def predict(features: Any, metas: Any) -> tuple:
        ((dets, labels),) = head.simple_test_bboxes(features, metas)
        return (*head.merge_aug_bboxes([dets[:, :4]], [dets[:, 4]], [metas]), labels)

    return [_merged(processor, predict, feats, img_metas, rescale)]


def merge_roi_views(
    head: Any, x: Any, proposal_list: Any, img_metas: Any, rescale: bool = False
) -> list[Any]:
    """The same for an RoI head. Without options mmdet's own averaging over the views stays."""
    processor = PostProcessor(head.postproc_profile.family(head).worker())
    cfg, unread = processor.cfg(), processor.family.unread_keys
    lost = beyond_stock(processor, cfg, unread) + ['postproc_decode'] * processor.has_own_decoding()
    if not lost and 'tta_cfg' not in cfg:
        return head.postproc_stock().aug_test(x, proposal_list, img_metas, rescale=rescale)
    if head.with_mask:
        given = ', '.join(lost) or 'tta_cfg'
        raise OptionError(f'on mmdet 2, test-time augmentation with masks cannot have {given}')

    def predict(features: Any, metas: Any) -> tuple:
        frame = [metas[0][key] for key in ('img_shape', 'scale_factor', 'flip', 'flip_direction')]
        proposals = bbox_mapping(proposal_list[0][:, :4], *frame)
        (by_class,) = head.simple_test(features, [proposals], metas)
        dets = torch.from_numpy(np.concatenate(by_class))
        labels = torch.from_numpy(np.repeat(np.arange(len(by_class)), [*map(len, by_class)]))
        return bbox_mapping_back(dets[:, :4], *frame), dets[:, 4], labels

    dets, labels = _merged(processor, predict, x, img_metas, rescale)
    return [bbox2result(dets, labels, processor.head.num_classes)]


def _merged(processor: PostProcessor, predict: Any, feats: Any, metas: Any, rescale: bool) -> tuple:
    """``predict`` gives a view's boxes, in the original image, with their scores and labels."""
    plan = processor.view_plan(processor.cfg().get('tta_cfg'), 'test_cfg.tta_cfg')
    with asking([processor.head], Request(plan.each)):
        views = list(map(predict, feats, metas))
    kept = merged_views(views, plan.merged, metas[0][0].get('ori_shape'))
    if not rescale:
        kept = kept._replace(boxes=kept.boxes * np.asarray(metas[0][0]['scale_factor'], np.float32))
    return packed(kept, True, views[0][0].device)
