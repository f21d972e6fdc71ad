"""Every served head, built from the config that mmdet ships, on either mmdet version."""

from __future__ import annotations

import copy
import functools
from pathlib import Path
from typing import Any, NamedTuple, Sequence

import mmdet
import numpy as np
import torch
from torch import Tensor

from mmdet_postproc.heads.hooks import REGISTRY
from mmdet_postproc.heads.twins import TWINS
from mmdet_postproc.stack import MMDET2

if MMDET2:
    from mmcv import Config, ConfigDict
else:
    from mmdet.utils import register_all_modules
    from mmengine import Config, ConfigDict

    register_all_modules()

PACKAGED = Path(mmdet.__file__).parent / '.mim' / 'configs'

# A config for each head, as a pattern that fits the spelling of both versions.
_CONFIGS = {
    'ATSSHead': 'atss/atss_r50_fpn_1x_coco',
    'AutoAssignHead': 'autoassign/autoassign_r50*',
    'BoxInstBboxHead': 'boxinst/boxinst_r50*',
    'CenterNetUpdateHead': 'centernet/centernet-update_r50-caffe*',
    'CondInstBboxHead': 'condinst/condinst_r50*',
    'DDODHead': 'ddod/ddod_r50_fpn_1x_coco',
    'FCOSHead': 'fcos/fcos_r50?caffe_fpn_gn-head_1x_coco',
    'FoveaHead': 'foveabox/fovea_r50_fpn_4x*1x_coco',
    'FreeAnchorRetinaHead': 'free_anchor/*r50_fpn_1x_coco',
    'FSAFHead': 'fsaf/fsaf_r50_fpn_1x_coco',
    'GFLHead': 'gfl/gfl_r50_fpn_1x_coco',
    'LADHead': 'lad/lad_r50*',
    'LDHead': 'ld/ld_r18*',
    'NASFCOSHead': 'nas_fcos/*nashead*',
    'PAAHead': 'paa/paa_r50_fpn_1x_coco',
    'PISARetinaHead': 'pisa/*retinanet?r50*',
    'PISASSDHead': 'pisa/*ssd300*',
    'RepPointsHead': 'reppoints/reppoints?moment_r50_fpn_1x_coco',
    'RetinaHead': 'retinanet/retinanet_r50_fpn_1x_coco',
    'RetinaSepBNHead': 'nas_fpn/retinanet_r50_fpn_crop640*',
    'RTMDetInsSepBNHead': 'rtmdet/rtmdet-ins_tiny*',
    'RTMDetSepBNHead': 'rtmdet/rtmdet_tiny*',
    'SABLRetinaHead': 'sabl/sabl?retinanet_r50_fpn_1x_coco',
    'SSDHead': 'ssd/ssd300_coco',
    'TOODHead': 'tood/tood_r50_fpn_1x_coco',
    'VFNetHead': 'vfnet/vfnet_r50_fpn_1x_coco',
    'YOLOFHead': 'yolof/yolof_r50*1x_coco',
    'YOLOV3Head': 'yolo/yolov3_d53*608*273e_coco',
    'YOLOXHead': 'yolox/yolox_s_*',
}
# Heads that no shipped config uses: a relative's config, less the keys that only it takes.
_RELATIVES = {
    'AnchorHead': ('RetinaHead', ('stacked_convs',)),
    'AscendAnchorHead': ('RetinaHead', ('stacked_convs',)),
    'AscendRetinaHead': ('RetinaHead', ()),
    'AscendSSDHead': ('SSDHead', ()),
    'RTMDetHead': ('RTMDetSepBNHead', ('exp_on_reg', 'share_conv', 'pred_kernel_size')),
    'RTMDetInsHead': ('RTMDetInsSepBNHead', ('share_conv', 'pred_kernel_size')),
}
#: The dense heads that make detections.
HEADS = tuple(name for name in sorted({*_CONFIGS, *_RELATIVES}) if f'PostProc{name}' in TWINS)


class Result(NamedTuple):
    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray


@functools.lru_cache(maxsize=None)
def _packaged_model(name: str) -> Any:
    return Config.fromfile(str(min(PACKAGED.glob(f'{_CONFIGS[name]}.py')))).model


def model_config(name: str) -> Any:
    """The ``model`` of a packaged config whose head is ``name``."""
    relative, foreign_keys = _RELATIVES.get(name, (name, ()))
    model = copy.deepcopy(_packaged_model(relative))
    assert model.bbox_head.type == relative
    model.bbox_head.type = name
    for key in foreign_keys:
        del model.bbox_head[key]
    return model


def build(name: str, kind: Any = None, test_cfg: Any = None, **changes: Any) -> Any:
    """The head ``name``, or the class ``kind`` in its place, with ``test_cfg`` keys replaced."""
    model = model_config(name)
    settings = ConfigDict({**model.test_cfg, **(test_cfg or {})})
    cfg = ConfigDict({**model.bbox_head, 'type': kind or name, 'test_cfg': settings, **changes})
    head = REGISTRY.build(cfg).eval()
    if 'SSD' in name and not hasattr(head, 'loss_cls') and kind is None:
        head.loss_cls = None  # without it the stock SSD head of mmdet 3.3.0 cannot predict
    return head


def build_twin(name: str, test_cfg: Any = None, **changes: Any) -> Any:
    return build(name, f'PostProc{name}', test_cfg, **changes)


def meta(height: int, width: int, scale: tuple[float, float] = (1.6, 1.5)) -> dict[str, Any]:
    return dict(
        img_shape=(height, width, 3) if MMDET2 else (height, width),
        ori_shape=(round(height / scale[1]), round(width / scale[0])),
        scale_factor=np.array(scale * 2, np.float32) if MMDET2 else scale,
    )


def predict(head: Any, outputs: Sequence[Any], metas: Sequence[Any], **kwargs: Any) -> list[Any]:
    """Post-process a batch through the method that mmdet's detectors call."""
    with torch.no_grad():
        if MMDET2:
            return head.get_bboxes(*outputs, img_metas=metas, **kwargs)
        return head.predict_by_feat(*outputs, batch_img_metas=metas, **kwargs)


def unpack(result: Any) -> Result:
    parts: Sequence[Tensor]
    if not isinstance(result, tuple):
        parts = (getattr(result.bboxes, 'tensor', result.bboxes), result.scores, result.labels)
    elif len(result) == 2:
        dets = result[0] if len(result[0]) else torch.zeros(0, 5)
        parts = (dets[:, :4], dets[:, 4], result[1])
    else:
        parts = result
    return Result(*(part.cpu().numpy() for part in parts))


def mismatch(
    ours: Result, theirs: Result, cap: int | None = None, share: float = 1e-5
) -> str | None:
    """How two results differ beyond rounding and the order of equal scores, if they do.

    Stock mmdet's sort is not stable, so where ``cap`` cuts through equal scores any may stay.
    Scores may differ by this ``share``.
    """
    if len(ours.scores) != len(theirs.scores):
        return f'{len(ours.scores)} detections against {len(theirs.scores)}'
    if not (np.isfinite(ours.boxes).all() and np.isfinite(ours.scores).all()):
        return 'some of our boxes or scores are not finite'
    order = np.argsort(theirs.scores, kind='stable')
    boxes, scores, labels = (field[order] for field in theirs)
    free = np.ones(len(order), bool)
    for box, score, label in zip(*ours):
        slack = 1e-7 + share * abs(score)
        near = slice(*np.searchsorted(scores, (score - slack, score + slack)))
        # Stock PAA votes a box without area into NaNs, which then stand for any such box of ours.
        close = np.abs(boxes[near] - box) <= 0.02
        close |= np.isnan(boxes[near]) & (box[2:4] <= box[:2]).any()
        same = free[near] & (labels[near] == label) & close.all(1)
        if same.any():
            free[near.start + same.argmax()] = False
        elif not (len(scores) == cap and near.start == 0 < near.stop):
            return f'class {label}, score {score}, box {box.tolist()} has no match'
    return None
