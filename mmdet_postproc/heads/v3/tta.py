"""Test-time augmentation on mmdet 3."""

from __future__ import annotations

from typing import Any, Sequence

from mmdet.models.test_time_augs import DetTTAModel
from mmdet.structures.bbox import get_box_tensor
from mmengine.structures import InstanceData

from ...core import pipeline
from ...core.options import HeadTraits, ViewPlan, cached, plan_views
from ...core.select.outputs import upload
from ...errors import InputError, OptionError
from .. import context
from ..convert import pooled_views
from ..engine import Engine
from .boxes import like


class PostProcTTAModel(DetTTAModel):
    """Merges the views by any method, and keeps the head's thresholds and caps on the result.

    ``tta_cfg`` takes ``nms``, ``max_per_img`` and ``postproc``; what it leaves out is the head's.
    """

    keeps_postproc_options = True

    def __init__(self, tta_cfg: Any = None, **kwargs: Any) -> None:
        super().__init__(tta_cfg=tta_cfg, **kwargs)
        self._plan()  # bad options fail now, not at the first image

    def _head(self) -> Any:
        return getattr(self.module, 'bbox_head', None)

    def _plan(self) -> ViewPlan:
        head = self._head()
        if isinstance(head, Engine):
            return cached(plan_views, (head.test_cfg, self.tta_cfg), head.postproc_traits())
        # The views of any other detector arrive finished, and only the merge is ours.
        if 'nms' not in (self.tta_cfg or {}):
            raise OptionError("tta_cfg needs an nms, or a plugin head's to inherit")
        box_head = head or getattr(getattr(self.module, 'roi_head', None), 'bbox_head', None)
        traits = HeadTraits(num_classes=getattr(box_head, 'num_classes', None))
        plan = cached(plan_views, (None, self.tta_cfg), traits)
        test_cfg = getattr(self.module, 'test_cfg', None) or {}
        own, merge = test_cfg.get('rcnn', test_cfg).get('nms') or {}, plan.merged.suppression
        if own.get('type') == 'soft_nms' and merge is not None and merge.decays:
            raise OptionError(
                f"tta_cfg.nms.type={merge.type!r} would decay the scores of the detector's own "
                "Soft-NMS again. Use the head's twin, or merge by 'nms' or 'wbf'"
            )
        return plan

    def test_step(self, data: Any) -> Any:
        with context.setting(context.view, context.View(self._head(), self._plan().each)):
            return super().test_step(data)

    def _merge_single_sample(self, data_samples: Sequence[Any]) -> Any:
        found = [sample.pred_instances for sample in data_samples]
        if 'masks' in found[0]:
            raise InputError('test-time augmentation cannot merge masks')
        views = []
        for sample, instances in zip(data_samples, found):
            meta, boxes = sample.metainfo, instances.bboxes
            if meta.get('flip') and hasattr(boxes, 'flip_'):
                boxes = boxes.clone()
                boxes.flip_(meta['ori_shape'], meta['flip_direction'])
            elif meta.get('flip'):
                boxes, _ = self.merge_aug_bboxes([boxes], [instances.scores], [meta])
            views.append((get_box_tensor(boxes), instances.scores, instances.labels))
        device, weights = found[0].scores.device, [1.0] * len(views)
        kept = pipeline.run(pooled_views(views), self._plan().merged, True, weights, device)
        merged = InstanceData.cat(found)
        if len(merged):
            merged = merged[upload(kept.rows, device)]
        merged.bboxes = like(merged.bboxes, kept.boxes, device)
        merged.scores = upload(kept.scores, device)
        data_samples[0].pred_instances = merged
        return data_samples[0]
