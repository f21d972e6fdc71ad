"""The public functions against their peers."""

from __future__ import annotations

import importlib.util
from typing import Any, Callable

import cv2
import ensemble_boxes
import mmcv.ops
import numpy as np
import torch

from mmdet_postproc import ops

from .scenes import clustered_boxes
from .timing import Setup, race, require_equal, row, table, times
from .zoo import Result, mismatch

_PEERS = ('mmcv', 'torchvision', 'OpenCV', 'powerboxes', 'powerboxes R-tree', 'lsnms')
_IOU = 0.5


def _sizes(setup: Setup) -> tuple[int, ...]:
    return (300,) if setup.quick else (300, 5_000, 50_000)


def _installed(name: str) -> Any:
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


def _hard_contenders(arrays: tuple[np.ndarray, ...], device: str) -> dict[str, Callable[[], Any]]:
    """Each returns the kept indices, and gets its input in the form that it likes best."""
    boxes, scores, _ = arrays
    tensors = [torch.from_numpy(array).to(device) for array in arrays]
    cfg, wide = dict(type='nms', iou_threshold=_IOU), (boxes.astype(float), scores.astype(float))
    rectangles = np.concatenate((wide[0][:, :2], wide[0][:, 2:] - wide[0][:, :2]), 1)
    contenders = {
        'ours': lambda: ops.batched_nms(tensors[0], tensors[1], tensors[2], cfg)[1],
        'mmcv': lambda: mmcv.ops.batched_nms(*tensors, cfg)[1],
        'OpenCV': lambda: cv2.dnn.NMSBoxes(rectangles, scores, 0.0, _IOU),  # type: ignore[arg-type]
    }
    if torchvision := _installed('torchvision'):
        contenders['torchvision'] = lambda: torchvision.ops.batched_nms(*tensors, _IOU)
    if powerboxes := _installed('powerboxes'):
        contenders['powerboxes'] = lambda: powerboxes.nms(boxes, wide[1], _IOU, 0.0)
        contenders['powerboxes R-tree'] = lambda: powerboxes.rtree_nms(boxes, wide[1], _IOU, 0.0)
    if lsnms := _installed('lsnms'):
        contenders['lsnms'] = lambda: lsnms.nms(*wide, _IOU)
    return contenders


def functions(setup: Setup) -> None:
    """``batched_nms`` and ``weighted_boxes_fusion``, uncapped."""
    columns = ('Boxes', 'Ours', *_PEERS, 'Over the fastest peer', 'Over mmcv')
    table('Hard NMS, one class, no cap (ms; - is not installed)', *columns)
    for count in _sizes(setup):
        contenders = _hard_contenders(clustered_boxes(count, setup.seed), setup.device)
        kept = {name: set(run().tolist()) for name, run in contenders.items()}
        for name, theirs in kept.items():
            # Peers that work in float64 may put an IoU on the other side of the threshold.
            differing, allowed = (
                len(theirs ^ kept['ours']),
                0 if name == 'mmcv' else count // 10_000,
            )
            require_equal(name, f'{differing} boxes' if differing > allowed else None)
        ms = race(contenders, setup)
        ours = ms.pop('ours')
        ratios = times(min(ms.values()) / ours), times(ms['mmcv'] / ours)
        row(count, ours, *map(ms.get, _PEERS), *ratios)

    table(
        'Soft-NMS and WBF, one class, no cap', 'Method', 'Boxes', 'Ours, ms', 'Peer, ms', 'Speed-up'
    )
    for method in ('linear', 'gaussian'):
        for count in _sizes(setup):
            _row(f'Soft-NMS, {method} (mmcv)', count, setup, *_soft(method, count, setup))
    for count in _sizes(setup)[:2]:
        _row('WBF, 3 models (ensemble-boxes)', count, setup, *_wbf(count, setup))


def _soft(method: str, count: int, setup: Setup) -> tuple[Callable[[], Result], ...]:
    tensors = [torch.from_numpy(a).to(setup.device) for a in clustered_boxes(count, setup.seed)]

    def through(function: Any) -> Callable[[], Result]:
        def run() -> Result:
            dets = function(*tensors, dict(type='soft_nms', method=method))[0].cpu().numpy()
            return Result(dets[:, :4], dets[:, 4], np.zeros(len(dets)))

        return run

    return through(ops.batched_nms), through(mmcv.ops.batched_nms)


def _wbf(count: int, setup: Setup) -> tuple[Callable[[], Result], ...]:
    boxes, scores, labels = clustered_boxes(count, setup.seed)
    lists = [np.array_split(field, 3) for field in (boxes / boxes.max(), scores, labels)]

    def through(function: Any) -> Callable[[], Result]:
        def run() -> Result:
            fused, fused_scores, fused_labels = function(*lists)
            return Result(fused * 1000, fused_scores, fused_labels)

        return run

    return through(ops.weighted_boxes_fusion), through(ensemble_boxes.weighted_boxes_fusion)


def _row(
    case: str, count: int, setup: Setup, ours: Callable[[], Result], peer: Callable[[], Result]
) -> None:
    require_equal(case, mismatch(ours(), peer()))
    ms = race({'ours': ours, 'peer': peer}, setup)
    row(case, count, ms['ours'], ms['peer'], times(ms['peer'] / ms['ours']))
