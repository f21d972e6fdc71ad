"""Test-time augmentation on mmdet 3."""

from __future__ import annotations

import functools
from typing import Any, Mapping, Sequence

import numpy as np
from mmcv.transforms import TestTimeAug
from mmdet.datasets.transforms import PackDetInputs
from mmdet.models.test_time_augs import DetTTAModel
from mmdet.structures.bbox import get_box_tensor
from mmengine.structures import InstanceData

from ...core.options import HeadTraits, ViewPlan, cached, plan_views
from ...errors import InputError, OptionError
from ..asking import Request, asking, find_heads
from ..processor import PostProcessor
from ..tensors import merged_views
from .results import repacked

_FLIP_KEYS = ('flip', 'flip_direction', 'homography_matrix')
_AXES = dict(horizontal=(1,), vertical=(0,), diagonal=(0, 1))


class PostProcTTAModel(DetTTAModel):
    """Merges the views by any method, and keeps the head's thresholds and caps on the result.

    ``tta_cfg`` takes ``nms``, ``max_per_img`` and ``postproc``; what it leaves out is the head's.
    """

    keeps_postproc_options = True

    def __init__(self, tta_cfg: Any = None, **kwargs: Any) -> None:
        super().__init__(tta_cfg=tta_cfg, **kwargs)
        self._heads = find_heads(self.module)
        self.plan()  # bad options fail now, not at the first image

    def plan(self) -> ViewPlan:
        heads = [PostProcessor(head) for head in self._heads]
        if any(other.cfg() != heads[0].cfg() for other in heads[1:]):
            raise OptionError("the model's heads differ in test_cfg, and the merge can follow one")
        if heads:
            return heads[0].view_plan(self.tta_cfg, 'tta_cfg')
        # The views of any other detector arrive finished, and only the merge is ours.
        parts = [m for name, m in self.module.named_modules() if 'rpn_head' not in name]
        classes = [part.num_classes for part in parts if hasattr(part, 'num_classes')]
        traits = HeadTraits(num_classes=max(classes, default=None))
        plan = cached(plan_views, (None, self.tta_cfg), traits)
        methods = [(getattr(part, 'test_cfg', None) or {}).get('nms') or {} for part in parts]
        merge = plan.merged.suppression
        if merge is not None and merge.decays and any(m.get('type') == 'soft_nms' for m in methods):
            raise OptionError(
                f"tta_cfg.nms.type={merge.type!r} would decay the scores of the detector's own "
                "Soft-NMS again. Use the head's twin, or merge by 'nms' or 'wbf'"
            )
        return plan

    def test_step(self, data: Any) -> Any:
        with asking(self._heads, Request(self.plan().each)):
            return super().test_step(data)

    def _merge_single_sample(self, data_samples: Sequence[Any]) -> Any:
        found = [sample.pred_instances for sample in data_samples]
        for sample, own in zip(data_samples, found):
            if 'masks' in own and sample.get('flip'):
                own.masks = _unflipped_masks(own.masks, sample.metainfo)
        views = [
            (self._unflipped(own, sample.metainfo), own.scores, own.labels)
            for sample, own in zip(data_samples, found)
        ]
        kept = merged_views(views, self.plan().merged, data_samples[0].get('ori_shape'))
        pooled = InstanceData.cat(found)
        data_samples[0].pred_instances = repacked(kept, dict(results=pooled), pooled.scores.device)
        return data_samples[0]

    def _unflipped(self, view: InstanceData, meta: Mapping[str, Any]) -> Any:
        if 'flip' not in meta and np.diag(meta.get('homography_matrix', [[-1]])).min() < 0:
            raise InputError(
                "a view's meta does not say whether it was flipped: give the test pipeline a "
                "RandomFlip, with prob=0 for none, and add 'flip' to meta_keys"
            )
        boxes = view.bboxes
        if meta.get('flip') and hasattr(boxes, 'flip_'):
            boxes = boxes.clone()
            boxes.flip_(_mirrored_shape(meta), meta['flip_direction'])
        elif meta.get('flip'):
            mirrored = dict(meta, ori_shape=_mirrored_shape(meta))
            boxes, _ = self.merge_aug_bboxes([boxes], [view.scores], [mirrored])
        return get_box_tensor(boxes)


def _unflipped_masks(masks: Any, meta: Mapping[str, Any]) -> Any:
    """A merged box keeps the mask of its best member."""
    if not np.allclose(_mirrored_shape(meta), masks.shape[1:], atol=0.5):
        raise InputError(
            'a view was padded and then flipped, and mmdet has cut its masks to the wrong part: '
            'put RandomFlip before Pad in tta_pipeline'
        )
    return masks.flip([1 + axis for axis in _AXES[meta['flip_direction']]])


def _mirrored_shape(meta: Mapping[str, Any]) -> list[float]:
    """The size, in the original image's pixels, of what was flipped: it may have been padded."""
    shape, matrix = list(meta['ori_shape'][:2]), meta.get('homography_matrix', np.eye(3))
    for axis in _AXES[meta['flip_direction']]:
        row = 1 - axis  # the matrix has x first
        if matrix[row, row] < 0:
            shape[axis] = round(float(matrix[row, 2] / -matrix[row, row]), 3)
        elif meta['img_shape'][axis] > (shape[axis] + 1) * meta['scale_factor'][row] + 1:
            raise InputError(
                'a view was padded and flipped, and its meta does not say in which order: flip '
                "with mmdet's RandomFlip, and add 'homography_matrix' to meta_keys"
            )
    return shape


class _PackView:
    """The last step of a view's pipeline, which also keeps the keys that say how it was flipped."""

    def __init__(self, pack: PackDetInputs) -> None:
        self.pack = pack

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        geometry = {key: results[key] for key in _FLIP_KEYS if key in results}
        packed = self.pack(results)
        packed['data_samples'].set_metainfo(geometry)
        return packed

    def __repr__(self) -> str:
        return repr(self.pack)


def keep_flips_in_views() -> None:
    """``meta_keys`` usually drop ``homography_matrix``, which alone tells if padding was flipped.

    Only the pipelines inside a ``TestTimeAug`` are affected, and their transforms stay as they are.
    """
    construct = TestTimeAug.__init__

    @functools.wraps(construct)
    def construct_with_flips(self: TestTimeAug, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        for view in self.subroutines:
            if view.transforms and isinstance(view.transforms[-1], PackDetInputs):
                view.transforms[-1] = _PackView(view.transforms[-1])

    TestTimeAug.__init__ = construct_with_flips
