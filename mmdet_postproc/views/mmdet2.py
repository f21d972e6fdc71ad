"""Test-time augmentation on mmdet 2, where the head itself merges the views."""

from __future__ import annotations

from typing import Callable, Sequence

import numpy as np
import torch
from mmdet.core import bbox2result, bbox_mapping
from mmdet.models.dense_heads.dense_test_mixins import BBoxTestMixin
from torch import Tensor, nn

from ..core.geometry import Geometry
from ..errors import OptionError
from ..heads.calls import Meta
from ..heads.capture import Capture, capture_candidates
from ..heads.compatibility import ignored_by_stock
from ..heads.head_options import HeadOptions
from ..heads.results.mmdet2 import packed
from ..heads.tensors import to_instances
from .merge import merge_views
from .plan import FLIPPED_AXES


def merge_dense_views(
    processor: HeadOptions,
    feats: Sequence[Sequence[Tensor]],
    img_metas: Sequence[Sequence[Meta]],
    rescale: bool,
) -> list[tuple]:
    """Merge a dense head's views of one image according to ``test_cfg.tta_cfg``."""
    head = processor.head

    def predict(features: Sequence[Tensor], metas: Sequence[Meta]) -> tuple:
        ((dets, labels),) = head.simple_test_bboxes(features, metas)
        boxes, scores = dets[:, :4], dets[:, 4]
        if getattr(head.merge_aug_bboxes, '__func__', None) is BBoxTestMixin.merge_aug_bboxes:
            return boxes, scores, labels, _geometry(metas[0])
        # An override maps the boxes back to the original image itself.
        boxes, scores = head.merge_aug_bboxes([boxes], [scores], [metas])
        return boxes, scores, labels, Geometry.from_meta(metas[0], rescaled=True)

    return [_predict_and_merge(processor, predict, feats, img_metas, rescale)]


def merge_roi_views(
    head: nn.Module,
    x: Sequence[Sequence[Tensor]],
    proposal_list: Sequence[Tensor],
    img_metas: Sequence[Sequence[Meta]],
    rescale: bool = False,
) -> list:
    """Merge an RoI head's views. Without options, keep mmdet's averaging over the views."""
    processor = HeadOptions(head.postproc_profile.family(head).worker())
    cfg, unread = processor.cfg(), processor.family.unread_keys
    lost = ignored_by_stock(processor, cfg, unread)
    if processor.has_custom_decoding():
        lost.append('postproc_decode')
    if not lost and 'tta_cfg' not in cfg:
        return head.postproc_stock().aug_test(x, proposal_list, img_metas, rescale=rescale)
    if head.with_mask:
        names = ', '.join(lost) or 'tta_cfg'
        raise OptionError(f'on mmdet 2, test-time augmentation with masks does not support {names}')

    def predict(features: Sequence[Tensor], metas: Sequence[Meta]) -> tuple:
        transform = [
            metas[0][key] for key in ('img_shape', 'scale_factor', 'flip', 'flip_direction')
        ]
        proposals = bbox_mapping(proposal_list[0][:, :4], *transform)
        (by_class,) = head.simple_test(features, [proposals], metas)
        dets = torch.from_numpy(np.concatenate(by_class))
        labels = torch.from_numpy(np.repeat(np.arange(len(by_class)), [*map(len, by_class)]))
        return dets[:, :4], dets[:, 4], labels, _geometry(metas[0])

    dets, labels = _predict_and_merge(processor, predict, x, img_metas, rescale)
    return [bbox2result(dets, labels, processor.head.num_classes)]


def _predict_and_merge(
    processor: HeadOptions,
    predict: Callable[..., tuple],
    feats: Sequence[Sequence[Tensor]],
    metas: Sequence[Sequence[Meta]],
    rescale: bool,
) -> tuple:
    """``predict`` returns a view's (n, 4) boxes, scores, labels and ``Geometry``."""
    plan = processor.view_plan(processor.cfg().get('tta_cfg'), 'test_cfg.tta_cfg')
    with capture_candidates([processor.head], Capture(plan.per_view)):
        detections = list(map(predict, feats, metas))
    views = [to_instances(*view) for view in detections]
    device = detections[0][0].device
    kept = merge_views(views, plan.merged, device)
    if not rescale:
        kept = kept.replace(boxes=kept.boxes * np.asarray(metas[0][0]['scale_factor'], np.float32))
    return packed(kept, True, device)


def _geometry(meta: Meta) -> Geometry:
    """mmdet 2 flips an image after resizing it, and before padding it."""
    geometry = Geometry.from_meta(meta, rescaled=False)
    axes = FLIPPED_AXES[meta['flip_direction']] if meta['flip'] else ()
    x, y = (meta['img_shape'][1 - i] / geometry.scale[i] if i in axes else None for i in (0, 1))
    return geometry._replace(flipped_extent=(x, y))
