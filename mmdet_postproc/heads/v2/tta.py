"""Test-time augmentation on mmdet 2, where the head itself merges the views."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..asking import Request, asking
from ..processor import PostProcessor
from ..tensors import merged_views
from .results import packed


def merge_views(processor: PostProcessor, feats: Any, img_metas: Any, rescale: bool) -> list[tuple]:
    """Merge the views of one image as ``test_cfg.tta_cfg`` says."""
    head, views = processor.head, []
    plan = processor.view_plan(head.test_cfg.get('tta_cfg'), 'test_cfg.tta_cfg')
    with asking([head], Request(plan.each)):
        for features, metas in zip(feats, img_metas):
            ((dets, labels),) = head.simple_test_bboxes(features, metas)
            views.append((*head.merge_aug_bboxes([dets[:, :4]], [dets[:, 4]], [metas]), labels))
    kept = merged_views(views, plan.merged)
    if not rescale:
        scale = np.asarray(img_metas[0][0]['scale_factor'], np.float32)
        kept = kept._replace(boxes=kept.boxes * scale)
    return [packed(kept, None, None, True, views[0][0].device)]
