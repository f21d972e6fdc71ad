"""The families of mmdet's RoI heads. A method with a stock method's name replaces it."""

# ruff: noqa: RUF012  (the base class declares these as class variables)

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from ...core.geometry import Geometry
from ...errors import OptionError
from ...stack import MMDET2
from ...views.merge import merge_views
from ...views.plan import ViewPlan
from .. import compatibility, overrides
from ..capture import Capture, capture_candidates, open_captures
from ..family import Family, Picks
from ..hooks import PREDICT
from ..processor import PostProcessor
from ..results.installed import results
from ..tensors import to_instances
from .box_mixin import last_box_head
from .sparse import predict_sparse

if TYPE_CHECKING:
    from mmengine.structures import InstanceData

if not MMDET2:
    from ..results.extra_fields import add_empty_fields


class RoI(Family):
    package = 'mmdet.models.roi_heads'
    mixin = 'PostProcRoIMixin'
    heads = [
        'cascade_roi_head.CascadeRoIHead',
        'double_roi_head.DoubleHeadRoIHead',
        'dynamic_roi_head.DynamicRoIHead',
        'htc_roi_head.HybridTaskCascadeRoIHead',
        'pisa_roi_head.PISARoIHead',
        'point_rend_roi_head.PointRendRoIHead',
        'scnet_roi_head.SCNetRoIHead',
        'standard_roi_head.StandardRoIHead',
    ]
    bases = ['base_roi_head.BaseRoIHead']
    refused = {
        'multi_instance_roi_head.MultiInstanceRoIHead': 'it predicts a set of boxes for each RoI'
    }

    def worker(self) -> nn.Module:
        return last_box_head(self.head)

    def decode(self, picks: Picks) -> Tensor | tuple[Tensor, Tensor]:
        worker = self.worker()
        return worker.postproc_profile.family(worker).decode(picks)

    def predict(self, *args: Any, **kwargs: object) -> list:
        """``simple_test`` on mmdet 2."""
        stock = getattr(self.head.postproc_stock(), PREDICT)
        worker, metas = self.worker(), args[2] if MMDET2 and len(args) > 2 else None
        # mmdeploy 0.x passes no image size to the last stage of a cascade.
        with capture_candidates(
            [worker] if MMDET2 else [], Capture(all_candidates=False, metas=metas)
        ):
            return overrides.predict_and_check(
                PostProcessor(worker), lambda: stock(*args, **kwargs)
            )

    def predict_bbox(self, *args: Any, **kwargs: Any) -> list[InstanceData]:
        """Only on mmdet 3, whose RoI heads skip the box head if a batch has no proposals."""
        batch = self.detect_boxes(*args, **kwargs)
        cfg = next(filter(compatibility.is_test_cfg, (*args, *kwargs.values())), None)
        if cfg is None or compatibility.exporter() is not None:
            return batch
        if not any(map(len, batch)):
            worker = self.worker()
            names = PostProcessor(worker).options(cfg).extra_fields
            for result in batch:
                add_empty_fields(result, names, worker.num_classes)
        return batch

    def detect_boxes(self, *args: Any, **kwargs: object) -> list[InstanceData]:
        return self.head.postproc_stock().predict_bbox(*args, **kwargs)


class GridRCNN(RoI):
    heads = ['grid_roi_head.GridRoIHead']
    takes_precedence = refines_detections = True


class MaskScoring(RoI):
    heads = ['mask_scoring_roi_head.MaskScoringRoIHead']
    takes_precedence = True
    refines_detections = not MMDET2  # mmdet 2 returns separate mask scores


class SparseRCNN(RoI):
    heads = ['sparse_roi_head.SparseRoIHead']
    takes_precedence = True

    def predict(self, *args: Any, **kwargs: object) -> list:
        if MMDET2:
            return predict_sparse(self.head, PREDICT, args, kwargs)
        return super().predict(*args, **kwargs)

    def detect_boxes(self, *args: Any, **kwargs: object) -> list[InstanceData]:
        return predict_sparse(self.head, 'predict_bbox', args, kwargs)


class Trident(RoI):
    """TridentNet, which predicts with each branch and then merges the results."""

    heads = ['trident_roi_head.TridentRoIHead']
    takes_precedence = True

    def _plan(self) -> ViewPlan | None:
        """Plan the merge of the branches. Return None for a single branch."""
        if self.head.test_branch_idx != -1 and (MMDET2 or not self.head.training):
            return None
        processor = PostProcessor(self.worker())
        per_view, merged = processor.view_plan(dict(nms=processor.cfg().get('nms')), 'test_cfg')
        # No branch is flipped, and only a branch's call knows the image size.
        per_view = replace(per_view, box_correction=merged.box_correction)
        return ViewPlan(per_view, replace(merged, box_correction=None))

    def predict(self, *args: Any, **kwargs: object) -> list:
        plan = self._plan()
        if plan is None:
            return super().predict(*args, **kwargs)
        if any(capture.stages for capture in open_captures(self.worker())):
            raise OptionError('test-time augmentation needs one branch: set test_branch_idx')
        with capture_candidates([self.worker()], Capture(plan.per_view)):
            return super().predict(*args, **kwargs)

    def merge_trident_bboxes(self, *args: Any) -> InstanceData | tuple:
        if compatibility.exporter() is not None:
            return self.head.postproc_stock().merge_trident_bboxes(*args)
        plan = self._plan()
        if MMDET2:
            dets, labels = args
            if plan is None:
                return dets, labels
            kept = merge_views(
                [to_instances(dets[:, :4], dets[:, 4], labels, Geometry())], plan.merged
            )
            return results.repacked(kept, {}, dets.device)
        (branches,) = args
        if plan is None:
            return branches[0]
        pooled = type(branches[0]).cat(branches)
        views = [
            to_instances(branch.bboxes, branch.scores, branch.labels, Geometry())
            for branch in branches
        ]
        kept = merge_views(views, plan.merged, pooled.scores.device)
        return results.repacked(kept, dict(results=pooled), pooled.scores.device)
