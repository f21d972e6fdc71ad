"""The families of mmdet's dense heads. See ``Family`` and ``Dense`` for the attributes."""

# ruff: noqa: RUF012  (the base classes declare these as class variables)

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ...core.instances import Instances
from ...core.select import Field, Outputs, Rows, Selected
from ...stack import MMDET2
from ..calls import SETTINGS, Call, Parameters
from ..coders import boxes_from_cells, decode_boxes, decode_buckets, from_bins
from ..family import Picks, Priors
from ..hooks import BATCH, FINISH, FINISH_MASKS, HOOKS, IMAGE
from .base import Dense, signatures
from .masks import with_masks
from .priors import RegularPriors, points_and_strides, priors_for

if TYPE_CHECKING:
    from mmengine.structures import InstanceData


def _by_level(values: Sequence[float], picks: Picks) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device='cpu').index_select(0, picks.levels)


class WithoutFactor(Dense):
    heads = [
        'anchor_head.AnchorHead',
        'ascend_anchor_head.AscendAnchorHead',
        'ascend_retina_head.AscendRetinaHead',
        'ascend_ssd_head.AscendSSDHead',
        'centernet_update_head.CenterNetUpdateHead',
        'free_anchor_retina_head.FreeAnchorRetinaHead',
        'fsaf_head.FSAFHead',
        'pisa_retinanet_head.PISARetinaHead',
        'pisa_ssd_head.PISASSDHead',
        'retina_head.RetinaHead',
        'retina_sepbn_head.RetinaSepBNHead',
        'rtmdet_head.RTMDetHead',
        'rtmdet_head.RTMDetSepBNHead',
        'ssd_head.SSDHead',
        'vfnet_head.VFNetHead',
        'yolof_head.YOLOFHead',
    ]
    bases = ['anchor_free_head.AnchorFreeHead']
    traits = dict(has_factor=False)


class WithFactor(Dense):
    heads = [
        'atss_head.ATSSHead',
        'autoassign_head.AutoAssignHead',
        'ddod_head.DDODHead',
        'fcos_head.FCOSHead',
        'nasfcos_head.NASFCOSHead',
    ]
    traits = dict(has_factor=True)


class GFL(WithoutFactor):
    heads = ['gfl_head.GFLHead', 'ld_head.LDHead']
    replaces = [IMAGE]
    fixed_activation = 'sigmoid'

    def decode(self, picks: Picks) -> Tensor:
        centres, distances = from_bins(self.head, picks)
        return decode_boxes(self.head.bbox_coder, centres, distances, picks.img_shape)


class TOOD(WithoutFactor):
    heads = ['tood_head.TOODHead']
    replaces = [IMAGE]
    fixed_activation = 'none'

    def decode(self, picks: Picks) -> Tensor:
        return picks.preds * picks.strides[:, :1]


class Fovea(WithoutFactor):
    heads = ['fovea_head.FoveaHead']
    replaces = [IMAGE]
    fixed_activation = 'sigmoid'

    def decode(self, picks: Picks) -> Tensor:
        edges = _by_level(self.head.base_edge_list, picks)
        return self.head._bbox_decode(picks.priors, picks.preds, edges, picks.img_shape)


class RepPoints(WithoutFactor):
    heads = ['reppoints_head.RepPointsHead']
    replaces = [IMAGE]

    def decode(self, picks: Picks) -> Tensor:
        strides = picks.strides[:, :1]
        return self.head._bbox_decode(picks.priors, picks.preds, strides, picks.img_shape)


class PAA(WithFactor):
    heads = ['paa_head.PAAHead', 'lad_head.LADHead']
    replaces = [*HOOKS]
    bypasses = ['score_voting']
    fixed_activation = 'sigmoid'
    unread_keys = ['min_bbox_size']
    traits = dict(
        has_factor=True,
        fusion='sqrt',
        threshold_on='fused',
        topk_on='fused',
        topk_scope='priors',
        unlimited_at_zero=('nms_pre', 'max_per_img'),
    )

    def instance_traits(self) -> dict[str, Any]:
        return dict(
            super().instance_traits(), voting='paa' if self.head.with_score_voting else None
        )


class YOLOX(WithFactor):
    heads = ['yolox_head.YOLOXHead']
    replaces = [BATCH] if MMDET2 else [BATCH, FINISH]
    bypasses = ['_bboxes_nms']
    parameters = signatures(batch='cls_scores bbox_preds objectnesses')
    fixed_activation = 'sigmoid'
    unread_keys = ['nms_pre', 'min_bbox_size', 'max_per_img']
    traits = dict(
        has_factor=True, multi_label=False, threshold_on='fused', topk_on='fused', inclusive=True
    )

    def decode(self, picks: Picks) -> Tensor:
        return self.head._bbox_decode(torch.cat((picks.priors, picks.strides), 1), picks.preds)

    def decode_arrays(
        self, selected: Selected, priors: Priors, img_shape: Sequence[int]
    ) -> np.ndarray | None:
        if type(self).decode is not YOLOX.decode or not isinstance(priors, RegularPriors):
            return None
        strides = priors.strides.take(selected.levels, 0)
        return boxes_from_cells(self.head, priors.array_at(selected), strides, selected.preds)


class YOLOV3(WithFactor):
    heads = ['yolo_head.YOLOV3Head']
    replaces = [BATCH]
    parameters = signatures(batch='pred_maps')
    fixed_activation = 'sigmoid'
    traits = dict(has_factor=True, factor_thr_key='conf_thr', topk_scope='image')
    if MMDET2:
        # The stock head never reads nms_pre, although its configs set it. Ranking each level by the
        # final score applies the limit and still keeps the stock head's best detections.
        traits.update(topk_on='fused', topk_scope='level', unlimited_at_zero=('max_per_img',))

    def outputs(self, *outputs: Any) -> Outputs:
        if len(outputs) == 3:  # from the hook for one image
            cls, preds, factor = map(Field, outputs)
            return Outputs(cls, preds, factor, self.head.num_classes, self.activation())
        # A prior's channels are four for the box, the objectness, and then the classes.
        cls, preds, factor = (Field(outputs[0], s) for s in (slice(5, None), slice(4), slice(4, 5)))
        return Outputs(cls, preds, factor, self.head.num_attrib, self.activation())

    def loop_outputs(self, outputs: list[Any]) -> list[Any]:
        return self.outputs(*outputs).separate_maps()

    def decode(self, picks: Picks) -> Tensor:
        preds = torch.cat((picks.preds[:, :2].sigmoid(), picks.preds[:, 2:]), 1)
        strides = _by_level(self.head.featmap_strides, picks)[:, None]
        return self.head.bbox_coder.decode(picks.priors, preds, strides)


class SABLRetina(WithFactor):
    heads = ['sabl_retina_head.SABLRetinaHead']
    decodes_factor = True
    replaces = [BATCH, IMAGE]
    needs_stock_loop = True
    parameters = signatures(
        'cls_scores bbox_preds',
        'cls_scores bbox_cls_preds bbox_reg_preds',
        'mlvl_anchors img_shape scale_factor' if MMDET2 else 'mlvl_anchors img_meta',
    )

    def outputs(self, *outputs: Any) -> Outputs:
        """Each level has a pair of box maps: the buckets' logits and their offsets."""
        pairs = outputs[1] if len(outputs) == 2 else zip(*outputs[1:])
        return super().outputs(outputs[0], [torch.cat(tuple(pair), 1) for pair in pairs], None)

    def priors(self, call: Call, outputs: Outputs) -> Sequence[Priors]:
        anchors_by_image = [call.priors] * len(call.metas)
        if call.priors is None and self.head.get_anchors != self.head.postproc_stock().get_anchors:
            sizes = [level.shape[-2:] for level in outputs.cls.levels]
            anchors_by_image = self.head.get_anchors(
                sizes, call.metas, device=outputs.cls.levels[0].device
            )
        return [
            priors_for(self.head.square_anchor_generator, outputs, anchors)
            for anchors in anchors_by_image
        ]

    def decode(self, picks: Picks) -> tuple[Tensor, Tensor]:
        return decode_buckets(self.head.bbox_coder, picks.priors, picks.preds, picks.img_shape)


class CondInst(WithFactor):
    heads = ['condinst_head.CondInstBboxHead', 'boxinst_head.BoxInstBboxHead']
    carries_fields = True
    replaces = [BATCH, IMAGE]
    needs_stock_loop = True
    parameters = signatures(
        'cls_scores bbox_preds score_factors param_preds',
        'cls_score_list bbox_pred_list score_factor_list param_pred_list',
        'mlvl_points mlvl_strides img_meta',
    )

    def outputs(self, *outputs: Any) -> Outputs:
        return super().outputs(*outputs[:3])

    def carried_fields(
        self, call: Call, outputs: Outputs, image: int, selected: Selected
    ) -> Mapping[str, np.ndarray | Rows]:
        points = points_and_strides(self.head.prior_generator, outputs, selected)
        params = Rows(Field(call.outputs[3]), selected)
        return dict(param_preds=params, points=points[:, :2], strides=points[:, 2])


class RTMDetIns(WithoutFactor):
    heads = ['rtmdet_ins_head.RTMDetInsHead', 'rtmdet_ins_head.RTMDetInsSepBNHead']
    carries_fields = True
    replaces = [BATCH, IMAGE]
    needs_stock_loop = True
    finish_hooks = [FINISH_MASKS, FINISH]
    parameters = {
        **signatures(
            'cls_scores bbox_preds kernel_preds mask_feat score_factors',
            'cls_score_list bbox_pred_list kernel_pred_list mask_feat score_factor_list',
        ),
        FINISH_MASKS: Parameters(('results', 'mask_feat', *SETTINGS, 'img_meta')),
    }

    def outputs(self, *outputs: Any) -> Outputs:
        cls, preds, _, _, factors = outputs
        return super().outputs(cls, preds, factors)

    def priors(self, call: Call, outputs: Outputs) -> Sequence[Priors]:
        if not call.with_nms:
            raise ValueError(
                'RTMDet-Ins needs with_nms=True: otherwise every candidate gets a mask'
            )
        points = call.priors and [with_strides[:, :2] for with_strides in call.priors]
        return super().priors(call._replace(priors=points), outputs)

    def carried_fields(
        self, call: Call, outputs: Outputs, image: int, selected: Selected
    ) -> Mapping[str, np.ndarray | Rows]:
        points = points_and_strides(self.head.prior_generator, outputs, selected)
        return dict(priors=points, kernels=Rows(Field(call.outputs[2]), selected))

    def finalize(self, results: InstanceData, call: Call, image: int) -> InstanceData:
        features, meta = call.outputs[3][image], call.metas[image]
        return with_masks(self.head, results, features, call.cfg, call.rescale, meta)

    def finish_hook_kwargs(self, call: Call, image: int) -> dict[str, Tensor]:
        return dict(mask_feat=call.outputs[3][image])

    def _bbox_mask_post_process(self, mask_feat: Tensor, **named: Any) -> InstanceData:
        kept, rescale = self.head._bbox_post_process(**named), named.get('rescale', False)
        return with_masks(self.head, kept, mask_feat, named['cfg'], rescale, named.get('img_meta'))


class RPN(WithoutFactor):
    """The region proposal network, which has one class and suppresses each level separately."""

    heads = ['rpn_head.RPNHead']
    replaces = [IMAGE, FINISH]
    bypasses = [FINISH]  # its signature differs from the other heads'
    finish_hooks = []
    parameters = signatures(priors_and_meta=f'mlvl_{"anchors" if MMDET2 else "priors"} img_meta')
    del parameters[FINISH]
    unread_keys = ['score_thr']
    traits = dict(
        has_factor=False,
        has_tta_cfg=False,
        cfg_defaults=(('score_thr', -1),),
        unlimited_at_zero=('nms_pre',),
        unsupported_keys=(
            *('max_per_class', 'class_groups', 'multi_label', 'class_names'),
            'box_correction',  # the RoI head regresses each proposal anew
        ),
    )

    def batches(self, call: Call) -> Sequence[Call]:
        return [call._replace(rescale=False) if MMDET2 else call]  # as stock

    def labels(self, selected: Selected) -> np.ndarray:
        return selected.levels.copy()

    def adjust_kept(self, kept: Instances) -> Instances:
        return kept if MMDET2 else kept.replace(labels=np.zeros_like(kept.labels))

    def finalize(
        self, results: InstanceData | tuple, call: Call, image: int
    ) -> InstanceData | Tensor:
        return results[0] if MMDET2 and call.with_nms else results


_MULTI_STAGE = 'it refines its anchors in several stages'
_PREDICTS_MASKS = 'it predicts masks, not boxes'


class Refused(Dense):
    refused = {
        'cascade_rpn_head.CascadeRPNHead': _MULTI_STAGE,
        'cascade_rpn_head.StageCascadeRPNHead': _MULTI_STAGE,
        'embedding_rpn_head.EmbeddingRPNHead': 'it learns its proposals, and has no selection step',
        'maskformer_head.MaskFormerHead': _PREDICTS_MASKS,
        'base_mask_head.BaseMaskHead': _PREDICTS_MASKS,
        'solo_head.SOLOHead': _PREDICTS_MASKS,
        'yolact_head.YOLACTProtonet': _PREDICTS_MASKS,
        'yolact_head.YOLACTSegmHead': _PREDICTS_MASKS,
        'yolact_head.YOLACTHead': 'it suppresses with Fast NMS, over mask coefficients',
        'guided_anchor_head.GuidedAnchorHead': 'it predicts its own anchors and masks them',
        'centernet_head.CenterNetHead': 'it takes peaks of a heat map in place of suppression',
        'corner_head.CornerHead': 'it pairs corner keypoints, and has no box for each prior',
        'atss_vlfusion_head.ATSSVLFusionHead': 'its classes are the tokens of a text prompt',
        'clr_head.clr_head.CLRHead': 'it predicts lanes, not boxes',
    }
