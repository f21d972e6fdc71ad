"""Test-time augmentation on mmdet 3."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Mapping, Sequence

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

if TYPE_CHECKING:
    from mmdet.structures import DetDataSample

_FLIP_KEYS = ('flip', 'flip_direction', 'homography_matrix')


class PostProcTTAModel(DetTTAModel):
    """Test-time augmentation that merges the views by any suppression method.

    Unlike ``DetTTAModel``, it applies the head's thresholds and limits to the merged result.

    Args:
        tta_cfg: ``nms``, ``max_per_img`` and ``postproc`` for the merge. Omitted keys come from the
            head's ``test_cfg``.
        **kwargs: Passed to ``DetTTAModel``, including the detector as ``module``.
    """

    keeps_postproc_options = True

    def __init__(self, tta_cfg: Mapping[str, Any] | None = None, **kwargs: object) -> None:
        super().__init__(tta_cfg=tta_cfg, **kwargs)
        self._heads = find_heads(self.module)
        self.plan()  # bad options fail now, not at the first image

    def plan(self) -> ViewPlan:
        """Validate the current configs, and return the per-view and the merge stages."""
        heads = [HeadOptions(head) for head in self._heads]
        if any(other.cfg() != heads[0].cfg() for other in heads[1:]):
            raise OptionError('TTA needs the same test_cfg on every head of the model')
        if heads:
            return heads[0].view_plan(self.tta_cfg, 'tta_cfg')
        # Without a twin, the detector post-processes each view, and the plugin only merges them.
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

    def test_step(self, data: Mapping[str, list]) -> list[DetDataSample]:
        with capture_candidates(self._heads, Capture(self.plan().per_view)):
            return super().test_step(data)

    def _merge_single_sample(self, data_samples: Sequence[DetDataSample]) -> DetDataSample:
        predictions = [sample.pred_instances for sample in data_samples]
        views = [
            _as_view(instances, sample.metainfo)
            for sample, instances in zip(data_samples, predictions)
        ]
        for instances, view in zip(predictions, views):
            if 'masks' in instances and not view.geometry.is_original:
                instances.masks = _unflipped_masks(instances.masks, view.geometry)
        pooled = InstanceData.cat(predictions)
        kept = merge_views(views, self.plan().merged, pooled.scores.device)
        data_samples[0].pred_instances = repacked(kept, dict(results=pooled), pooled.scores.device)
        return data_samples[0]


def _as_view(instances: InstanceData, meta: Meta) -> Instances:
    """Convert one view's detections, which mmdet has rescaled but not flipped back."""
    geometry, boxes = _geometry(meta), instances.bboxes
    if get_box_tensor(boxes).shape[1] != 4 and meta.get('flip') and hasattr(boxes, 'flip_'):
        boxes = boxes.clone()  # rotated boxes, or others that only their own type can flip
        width, height = (extent or 0 for extent in geometry.flipped_extent)
        boxes.flip_((height, width), meta['flip_direction'])
        geometry = Geometry(geometry.original_size)
    return to_instances(get_box_tensor(boxes), instances.scores, instances.labels, geometry)


def _geometry(meta: Meta) -> Geometry:
    if 'flip' not in meta and np.diag(meta.get('homography_matrix', [[-1]])).min() < 0:
        raise InputError(
            "a view's meta does not record whether it was flipped: give the test pipeline a "
            "RandomFlip, with prob=0 for none, and add 'flip' to meta_keys"
        )
    axes = FLIPPED_AXES[meta['flip_direction']] if meta.get('flip') else ()
    x, y = (_flipped_extent(meta, axis) if axis in axes else None for axis in (0, 1))
    return Geometry.from_meta(meta, rescaled=True)._replace(flipped_extent=(x, y))


def _flipped_extent(meta: Meta, axis: int) -> float:
    """Return the flipped length in original pixels, which may include padding."""
    length, matrix = meta['ori_shape'][1 - axis], meta.get('homography_matrix', np.eye(3))
    if matrix[axis, axis] < 0:
        return round(float(matrix[axis, 2] / -matrix[axis, axis]), 3)
    if meta['img_shape'][1 - axis] > (length + 1) * meta['scale_factor'][axis] + 1:
        raise InputError(
            'a view was padded and flipped, and its meta does not record the order: flip '
            "with mmdet's RandomFlip, and add 'homography_matrix' to meta_keys"
        )
    return length


def _unflipped_masks(masks: Tensor, geometry: Geometry) -> Tensor:
    """Flip (n, H, W) masks back. A merged box keeps the mask of its top-scoring member."""
    extents = {
        2 - axis: extent
        for axis, extent in enumerate(geometry.flipped_extent)
        if extent is not None
    }
    if any(abs(masks.shape[dim] - extent) > 0.5 for dim, extent in extents.items()):
        raise InputError(
            'a view was padded and then flipped, and mmdet has cropped its masks incorrectly: '
            'put RandomFlip before Pad in tta_pipeline'
        )
    return masks.flip(list(extents))


class _PackView:
    """Wraps ``PackDetInputs`` to keep the meta keys that describe a view's flip."""

    def __init__(self, pack: PackDetInputs) -> None:
        self.pack = pack

    def __call__(self, results: dict[str, object]) -> dict[str, object]:
        geometry = {key: results[key] for key in _FLIP_KEYS if key in results}
        packed = self.pack(results)
        packed['data_samples'].set_metainfo(geometry)
        return packed

    def __repr__(self) -> str:
        return repr(self.pack)


def keep_flips_in_views() -> None:
    """Patch ``TestTimeAug`` so that each view's meta records how it was flipped.

    ``meta_keys`` usually omit ``homography_matrix``, the only record of whether the padding was
    flipped too. Pipelines outside a ``TestTimeAug`` are not affected.
    """
    stock_init = TestTimeAug.__init__

    @functools.wraps(stock_init)
    def init(self: TestTimeAug, *args: object, **kwargs: object) -> None:
        stock_init(self, *args, **kwargs)
        for view in self.subroutines:
            if view.transforms and isinstance(view.transforms[-1], PackDetInputs):
                view.transforms[-1] = _PackView(view.transforms[-1])

    TestTimeAug.__init__ = init
