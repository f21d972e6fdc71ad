"""RoI heads, RPNs and query heads from mmdet's configs, and generated inputs for them."""

from __future__ import annotations

import copy
import functools
from typing import Any, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor

from . import zoo
from .zoo import MMDET2, ConfigDict, Result

_ROI_CONFIGS = {
    'StandardRoIHead': 'faster_rcnn/faster?rcnn_r50_fpn_1x_coco',
    'StandardRoIHead, masks': 'mask_rcnn/mask?rcnn_r50_fpn_1x_coco',
    'StandardRoIHead, LVIS': 'lvis/mask?rcnn_r50_fpn_sample1e-3_ms*1x_lvis?v1',
    'StandardRoIHead, Seesaw': 'seesaw_loss/mask?rcnn_r50_fpn_*random*2x_lvis?v1',
    'StandardRoIHead, SABL': 'sabl/sabl?faster?rcnn_r50_fpn_1x_coco',
    'CascadeRoIHead': 'cascade_rcnn/cascade?mask?rcnn_r50_fpn_1x_coco',
    'CascadeRoIHead, SABL': 'sabl/sabl?cascade?rcnn_r50_fpn_1x_coco',
    'DoubleHeadRoIHead': 'double_heads/dh?faster?rcnn_r50_fpn_1x_coco',
    'DynamicRoIHead': 'dynamic_rcnn/dynamic?rcnn_r50_fpn_1x_coco',
    'GridRoIHead': 'grid_rcnn/grid?rcnn_r50_fpn_gn-head_2x_coco',
    'HybridTaskCascadeRoIHead': 'htc/htc_r50_fpn_1x_coco',
    'MaskScoringRoIHead': 'ms_rcnn/ms?rcnn_r50_fpn_1x_coco',
    'PISARoIHead': 'pisa/*faster?rcnn_r50_fpn*_1x_coco',
    'PointRendRoIHead': 'point_rend/point?rend_r50?caffe_fpn_ms*1x_coco',
    'SCNetRoIHead': 'scnet/scnet_r50_fpn_1x_coco',
    'SparseRoIHead': 'sparse_rcnn/sparse?rcnn_r50_fpn_1x_coco',
    'SparseRoIHead, masks': 'queryinst/queryinst_r50_fpn_1x_coco',
    'TridentRoIHead': 'tridentnet/tridentnet_r50?caffe_1x_coco',
}
_QUERY_CONFIGS = {
    'DETRHead': 'detr/detr_r50_*150e_coco',
    'ConditionalDETRHead': 'conditional_detr/conditional-detr_r50*',
    'DABDETRHead': 'dab_detr/dab-detr_r50*',
    'DeformableDETRHead': 'deformable_detr/deformable?detr_r50*',
    'DINOHead': 'dino/dino-4scale_r50_8xb2-12e_coco',
    'DDQDETRHead': 'ddq/ddq-detr-4scale_r50*',
    'GroundingDINOHead': 'grounding_dino/grounding_dino_swin-t_pretrain_obj365_goldg_cap4m',
}
ROI_HEADS = tuple(_ROI_CONFIGS)
QUERY_HEADS = tuple(name for name in _QUERY_CONFIGS if f'PostProc{name}' in zoo.TWINS)
PROMPT = {label: list(range(3 * label - 2, 3 * label - label % 2)) for label in range(1, 81)}


@functools.lru_cache(maxsize=None)
def _packaged(pattern: str) -> Any:
    return zoo.Config.fromfile(str(min(zoo.PACKAGED.glob(f'{pattern}.py')))).model


def model_config(name: str) -> Any:
    return copy.deepcopy(_packaged({**_ROI_CONFIGS, **_QUERY_CONFIGS}[name]))


def build_head(head: Any, test_cfg: Any, kind: Any = None) -> Any:
    """With the same random weights each time. ``kind`` is another type; True is the twin."""
    kind = f'PostProc{head["type"]}' if kind is True else kind or head['type']
    torch.manual_seed(0)
    return zoo.REGISTRY.build(ConfigDict({**head, 'type': kind, 'test_cfg': test_cfg})).eval()


def build_roi(name: str, kind: Any = None, **test_cfg: Any) -> Any:
    model = model_config(name)
    return confident(build_head(model.roi_head, {**model.test_cfg.rcnn, **test_cfg}, kind))


def confident(roi_head: Any) -> Any:
    """New layers find every class equally likely, so that none passes a threshold."""
    for name, layer in roi_head.named_modules():
        if name.endswith('fc_cls') and type(layer) is torch.nn.Linear:
            layer.weight.data *= 3 if 'Sparse' in type(roi_head).__name__ else 40
    return roi_head


def build_rpn(kind: Any = None, **test_cfg: Any) -> Any:
    model = model_config('StandardRoIHead')
    return build_head(model.rpn_head, {**model.test_cfg.rpn, **test_cfg}, kind)


def build_query(name: str, kind: Any = None, **test_cfg: Any) -> Any:
    model = model_config(name)
    head = dict(model.bbox_head, train_cfg=model.train_cfg)
    return build_head(head, {**model.test_cfg, **test_cfg}, kind)


def proposals(
    count: int, size: Sequence[int], objects: int, generator: Any
) -> tuple[Tensor, Tensor]:
    """Boxes in clusters, and the cluster of each."""
    extent = torch.tensor([size[1], size[0]]).float()
    centres = (0.15 + 0.7 * torch.rand(objects, 2, generator=generator)) * extent
    sides = (0.08 + 0.25 * torch.rand(objects, 2, generator=generator)) * extent
    owners = torch.randint(objects, (count,), generator=generator)
    boxes = torch.cat((centres - sides / 2, centres + sides / 2), 1)[owners]
    boxes += 0.12 * sides.repeat(1, 2)[owners] * torch.randn(count, 4, generator=generator)
    return boxes.clamp(min=0), owners


class Segmented(NamedTuple):
    found: Result
    masks: Any  # in the order of ``found``, or None


@torch.no_grad()
def predict_roi(
    head: Any, metas: Sequence[Any], counts: Sequence[int], rescale: bool = True
) -> list[Any]:
    """The head's own results, for random features and this many proposals in each image."""
    generator, size = torch.Generator().manual_seed(1), (128, 160)
    metas = [dict(meta, flip=False) for meta in metas]
    extractor = head.bbox_roi_extractor
    extractor = extractor[0] if hasattr(extractor, '__len__') else extractor
    strides = (4, 8, 16, 32, 64) if extractor.num_inputs > 1 else extractor.featmap_strides
    features = [
        torch.randn(
            len(metas), extractor.out_channels, *(n // s for n in size), generator=generator
        )
        for s in strides
    ]
    boxes = [proposals(count, size, 4, generator)[0] for count in counts]
    learned = [torch.randn(count, 256, generator=generator) for count in counts]
    is_sparse = hasattr(head, 'proposal_feature_channel')
    if MMDET2 and is_sparse:
        return head.simple_test(features, *map(torch.stack, (boxes, learned)), metas, None, rescale)
    if MMDET2:
        return head.simple_test(features, boxes, metas, rescale=rescale)
    from mmdet.structures import DetDataSample
    from mmengine.structures import InstanceData

    given = [InstanceData(bboxes=own, features=more) for own, more in zip(boxes, learned)]
    return head.predict(features, given, [DetDataSample(metainfo=m) for m in metas], rescale)


def unpack_roi(result: Any) -> Segmented:
    if not MMDET2:
        return Segmented(zoo.unpack(result), result.masks.numpy() if 'masks' in result else None)
    by_class, masks = result if isinstance(result, tuple) else (result, None)
    masks = masks[0] if isinstance(masks, tuple) else masks  # Mask Scoring adds their scores
    rows, labels = np.concatenate(by_class), np.repeat(range(len(by_class)), [*map(len, by_class)])
    return Segmented(
        Result(rows[:, :4], rows[:, 4], labels),
        masks and np.array([mask for own in masks for mask in own]),
    )


def last_box_head(roi_head: Any) -> Any:
    return roi_head.bbox_head[-1] if hasattr(roi_head.bbox_head, '__len__') else roi_head.bbox_head


def box_outputs(
    roi_head: Any, counts: Sequence[int], objects: int, seed: int, size: Sequence[int] = (120, 155)
) -> tuple[list[Any], ...]:
    """The RoIs of each image, and what the last box head might predict for them.

    A third lie on objects, with a likely class and a few rivals; the others see background.
    """
    head, generator = last_box_head(roi_head), torch.Generator().manual_seed(seed)
    classes, images = head.num_classes, []

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    for image, count in enumerate(counts):
        boxes, owners = proposals(count, size, objects, generator)
        boxes[count // 3 :] = proposals(count, size, count, generator)[0][count // 3 :]
        logits = 1.2 * normal(count, head.fc_cls.out_features)
        logits[:, classes : classes + 1] += 4.5 + np.log(classes)
        labels, some = torch.randint(classes, (objects, 3), generator=generator), range(count // 3)
        for rank, own in enumerate(labels[owners[some]].T):
            logits[some, own] += 5 + np.log(classes) - 2 * rank + normal(len(some))
        preds: Any = None
        if hasattr(head, 'num_buckets'):
            preds = 3 * normal(count, 4 * head.side_num), normal(count, 4 * head.side_num)
        elif head.with_reg and not hasattr(head, 'attention'):
            preds = 0.5 * normal(count, 4 * (1 if head.reg_class_agnostic else classes))
        images.append((torch.cat((torch.full((count, 1), image), boxes), 1), logits, preds))
    return tuple(map(list, zip(*images)))


@torch.no_grad()
def predict_boxes(roi_head: Any, outputs: Any, metas: Sequence[Any]) -> list[Any]:
    """The call by which an RoI head gets its detections."""
    head, cfg = last_box_head(roi_head), roi_head.test_cfg
    if not MMDET2:
        return head.predict_by_feat(*outputs, metas, rcnn_test_cfg=cfg, rescale=True)
    images = (
        (*own, meta['img_shape'], meta['scale_factor']) for meta, *own in zip(metas, *outputs)
    )
    return [head.get_bboxes(*image, rescale=True, cfg=cfg) for image in images]


def query_outputs(head: Any, queries: int, seed: int, batch: int = 1) -> tuple[Any, ...]:
    """What the head's ``forward`` might return: a few queries on each object, most on none."""
    generator = torch.Generator().manual_seed(seed)
    is_grounding = hasattr(head, 'max_text_len')
    channels = head.max_text_len if is_grounding else head.cls_out_channels
    logits = torch.randn(2, batch, queries, channels, generator=generator) - 6
    boxes = torch.zeros(2, batch, queries, 4)
    for image in range(batch):
        corners, owners = proposals(queries, (1, 1), 12, generator)
        boxes[:, image] = (
            torch.cat(
                (corners[:, :2] + corners[:, 2:], 2 * (corners[:, 2:] - corners[:, :2]).abs()), 1
            )
            / 2
        )
        some = torch.arange(queries // 3)
        logits[:, image, some, owners[some]] += 9 * torch.rand(len(some), generator=generator)
    if not head.loss_cls.use_sigmoid:
        logits[..., -1] += 6
    if hasattr(head, 'aux_loss_for_dense'):  # DDQ's decoder leaves a mask of the distinct queries
        mask = torch.rand(batch, 1, queries, generator=generator) < 0.7
        head.cache_dict = dict(distinct_query_mask=[mask.repeat_interleave(8, 0)], num_heads=8)
    if MMDET2:
        return (logits, boxes, None, None) if hasattr(head, 'as_two_stage') else ([logits], [boxes])
    return logits, boxes


def predict_query(head: Any, outputs: Any, metas: Sequence[Any], **kwargs: Any) -> list[Any]:
    if hasattr(head, 'max_text_len'):
        kwargs.setdefault('batch_token_positive_maps', [PROMPT] * len(metas))
    return zoo.predict(head, outputs, metas, **kwargs)


def unpack_proposals(result: Any) -> Result:
    if not MMDET2:
        return zoo.unpack(result)
    return zoo.unpack((result, torch.zeros(len(result), dtype=torch.long)))
