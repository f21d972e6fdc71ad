"""Test-time augmentation on mmdet 3."""

from __future__ import annotations

import functools
from typing import Any, Sequence

import numpy as np
from mmcv.transforms import TestTimeAug
from mmdet.datasets.transforms import PackDetInputs
from mmdet.models.test_time_augs import DetTTAModel
from mmdet.structures.bbox import get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor

from ..core.config.cache import cached
from ..core.config.traits import HeadTraits
from ..core.geometry import Geometry
from ..core.instances import Instances
from ..errors import InputError, OptionError
from ..heads.calls import Meta
from ..heads.capture import Capture, capture_candidates, find_heads
from ..heads.head_options import HeadOptions
from ..heads.results.mmdet3 import repacked
from ..heads.tensors import to_instances
from .merge import merge_views
from .plan import FLIPPED_AXES, ViewPlan, plan_views

_FLIP_KEYS = ('flip', 'flip_direction', 'homography_matrix')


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
        heads = [HeadOptions(head) for head in self._heads]
        if any(other.cfg() != heads[0].cfg() for other in heads[1:]):
            raise OptionError('TTA needs the same test_cfg on every head of the model')
        if heads:
            return heads[0].view_plan(self.tta_cfg, 'tta_cfg')
        # The views of any other detector arrive finished, and only the merge is ours.
        parts = [m for name, m in self.module.named_modules() if 'rpn_head' not in name]
        classes = [part.num_classes for part in parts if hasattr(part, 'num_classes')]
        traits = HeadTraits(num_classes=max(classes, default=None))
        plan = cached(plan_views, (None, self.tta_cfg), traits)
        methods = [(getattr(part, 'test_cfg', None) or {}).get('nms') or {} for part in parts]
        merge = plan.merged.method
        if merge is not None and merge.decays and any(m.get('type') == 'soft_nms' for m in methods):
            raise OptionError(
                f"tta_cfg.nms.type={merge.type!r} would decay the scores of the detector's own "
                "Soft-NMS again. Use the head's twin, or merge by 'nms' or 'wbf'"
            )
        return plan

    def test_step(self, data: Any) -> Any:
        with capture_candidates(self._heads, Capture(self.plan().each)):
            return super().test_step(data)

    def _merge_single_sample(self, data_samples: Sequence[Any]) -> Any:
        found = [sample.pred_instances for sample in data_samples]
        views = [_as_view(own, sample.metainfo) for sample, own in zip(data_samples, found)]
        for own, view in zip(found, views):
            if 'masks' in own and not view.geometry.is_original:
                own.masks = _unflipped_masks(own.masks, view.geometry)
        pooled = InstanceData.cat(found)
        kept = merge_views(views, self.plan().merged, pooled.scores.device)
        data_samples[0].pred_instances = repacked(kept, dict(results=pooled), pooled.scores.device)
        return data_samples[0]


def _as_view(found: InstanceData, meta: Meta) -> Instances:
    """The detections of one view, which mmdet has rescaled but not flipped back."""
    geometry, boxes = _geometry(meta), found.bboxes
    if get_box_tensor(boxes).shape[1] != 4 and meta.get('flip') and hasattr(boxes, 'flip_'):
        boxes = boxes.clone()  # rotated boxes, or others that only their own type can flip
        width, height = (own or 0 for own in geometry.flipped_extent)
        boxes.flip_((height, width), meta['flip_direction'])
        geometry = Geometry(geometry.original_size)
    return to_instances(get_box_tensor(boxes), found.scores, found.labels, geometry)


def _geometry(meta: Meta) -> Geometry:
    if 'flip' not in meta and np.diag(meta.get('homography_matrix', [[-1]])).min() < 0:
        raise InputError(
            "a view's meta does not say whether it was flipped: give the test pipeline a "
            "RandomFlip, with prob=0 for none, and add 'flip' to meta_keys"
        )
    axes = FLIPPED_AXES[meta['flip_direction']] if meta.get('flip') else ()
    x, y = (_flipped_extent(meta, axis) if axis in axes else None for axis in (0, 1))
    return Geometry.from_meta(meta, rescaled=True)._replace(flipped_extent=(x, y))


def _flipped_extent(meta: Meta, axis: int) -> float:
    """The length of what was flipped, in the original image's pixels: it may have been padded."""
    length, matrix = meta['ori_shape'][1 - axis], meta.get('homography_matrix', np.eye(3))
    if matrix[axis, axis] < 0:
        return round(float(matrix[axis, 2] / -matrix[axis, axis]), 3)
    if meta['img_shape'][1 - axis] > (length + 1) * meta['scale_factor'][axis] + 1:
        raise InputError(
            'a view was padded and flipped, and its meta does not say in which order: flip '
            "with mmdet's RandomFlip, and add 'homography_matrix' to meta_keys"
        )
    return length


def _unflipped_masks(masks: Tensor, geometry: Geometry) -> Tensor:
    """(n, H, W). A merged box keeps the mask of its best member."""
    extents = {2 - axis: own for axis, own in enumerate(geometry.flipped_extent) if own is not None}
    if any(abs(masks.shape[dim] - extent) > 0.5 for dim, extent in extents.items()):
        raise InputError(
            'a view was padded and then flipped, and mmdet has cut its masks to the wrong part: '
            'put RandomFlip before Pad in tta_pipeline'
        )
    return masks.flip(list(extents))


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
