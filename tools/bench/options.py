"""Every method and option, and test-time augmentation."""

from __future__ import annotations

import runpy
from functools import partial
from pathlib import Path
from typing import Any, Callable
from unittest import mock

import numpy as np
import torch
from ensemble_boxes import weighted_boxes_fusion

from mmdet_postproc.core import select
from mmdet_postproc.heads.capture import Capture, capture_candidates

from . import zoo
from .heads import FULL_SIZE, mapped
from .scenes import head_outputs
from .timing import Setup, race, require_equal, row, table, times

_HARD = dict(type='nms', iou_threshold=0.5)
_CASES: dict[str, tuple[Any, dict[str, Any]]] = {
    'no option': (_HARD, {}),
    'diou': (dict(_HARD, metric='diou'), {}),
    'ios': (dict(_HARD, metric='ios'), {}),
    'class_agnostic': (dict(_HARD, class_agnostic=True), {}),
    'iou_threshold per class': (dict(_HARD, iou_threshold=np.linspace(0.3, 0.7, 80).tolist()), {}),
    'class_groups': (_HARD, dict(class_groups=[list(range(40))])),
    **{f'Soft-NMS, {m}': (dict(type='soft_nms', method=m), {}) for m in ('linear', 'naive')},
    'Soft-NMS, gaussian': (dict(type='soft_nms', method='gaussian'), {}),
    **{f'Matrix NMS, {k}': (dict(type='matrix_nms', kernel=k), {}) for k in ('linear', 'gaussian')},
    'wbf': (dict(type='wbf'), {}),
    **{f'voting={kind}': (_HARD, dict(voting=kind)) for kind in ('score', 'paa')},
    'consensus': (_HARD, dict(consensus=0.5)),
    'box_correction per class': (_HARD, dict(box_correction=[(-0.02, -0.01, 0, 0.01)] * 80)),
    'conf_thr, max_per_class': (_HARD, dict(conf_thr=0.1, max_per_class=2)),
    'sqrt, both on fused': (_HARD, dict(fusion='sqrt', threshold_on='fused', topk_on='fused')),
    'power': (_HARD, dict(fusion='power', exponents=(1.4, 0.6))),
    'multi_label=False': (_HARD, dict(multi_label=False)),
    'extra_fields': (_HARD, dict(extra_fields=['class_scores', 'prior_inds', 'levels'])),
}


def _inputs(head: Any, setup: Setup, view: int = 0) -> tuple[Any, list[Any]]:
    size = (96, 128) if setup.quick else FULL_SIZE
    outputs = head_outputs(head, size, 60, setup.seed)
    # Views of one scene, whose scores differ a little.
    outputs = mapped(lambda tensor: (tensor * (1 + view / 97)).to(setup.device), outputs)
    return outputs, [dict(zoo.meta(*size), flip=False, flip_direction=None)]


def other_scan() -> Any:
    """A context in which the torch scan runs on the CPU too."""

    def scan(maps: Any, rule: Any, images: int) -> Any:
        return select.DeviceScan(maps, rule, False, images).selected(rule)

    return mock.patch.object(select, 'scan_on_host', scan)


def _slow_answer(twin: Any, outputs: Any, metas: Any) -> zoo.Result:
    """The other scan's candidates, through the tests' slow reference."""
    with other_scan(), capture_candidates([twin], Capture()) as capture:
        found = zoo.unpack(zoo.predict(twin, outputs, metas, with_nms=False)[0])
    reference = runpy.run_path(str(Path(__file__).parents[2] / 'tests' / 'reference.py'))
    candidates, options, *_ = capture.images[0]
    return zoo.Result(*reference['finish'](*found, options.stages, candidates.geometry.image_size))


def options(setup: Setup) -> None:
    """Each method and option on FCOS, against the stock head with its hard NMS."""
    table('Methods and options, FCOS, 60 objects', 'Option', 'Stock, ms', 'Twin, ms', 'Speed-up')
    stock = zoo.build('FCOSHead')
    outputs, metas = _inputs(stock, setup)
    for case, (nms, postproc) in _CASES.items():
        if case == 'extra_fields' and zoo.MMDET2:
            continue
        twin = zoo.build_twin('FCOSHead', dict(nms=nms, postproc=postproc))
        ours = zoo.unpack(zoo.predict(twin, outputs, metas)[0])
        require_equal(case, zoo.mismatch(ours, _slow_answer(twin, outputs, metas)))
        heads = dict(stock=stock, twin=twin)
        ms = race({k: partial(zoo.predict, h, outputs, metas) for k, h in heads.items()}, setup)
        row(case, ms['stock'], ms['twin'], times(ms['stock'] / ms['twin']))


class _Detector(torch.nn.Module):
    """A detector whose images are its head's outputs, so that only post-processing is timed."""

    def __init__(self, head: Any) -> None:
        super().__init__()
        self.bbox_head, self.test_cfg = head, head.test_cfg

    def test_step(self, data: Any) -> Any:
        from mmdet.structures import DetDataSample

        (found,) = zoo.predict(self.bbox_head, data['outputs'], [data['meta']], rescale=True)
        return [DetDataSample(metainfo=data['meta'], pred_instances=found)]


def view_merger(head: Any, wrapper: str, tta_cfg: Any) -> Callable[[Any, Any], Any]:
    """A function from the outputs and the metas of all views to the merged result."""
    if zoo.MMDET2:
        head.forward = lambda features: features
        head.test_cfg.update(dict(tta_cfg=tta_cfg) if tta_cfg else {})
        return lambda outputs, metas: head.aug_test(outputs, [[m] for m in metas], True)[0]
    cfg = zoo.ConfigDict(type=wrapper, tta_cfg=tta_cfg)
    model = zoo.REGISTRY.build(cfg, default_args=dict(module=_Detector(head)))
    return lambda outputs, metas: (
        model.test_step(dict(outputs=outputs, meta=metas))[0].pred_instances
    )


def tta(setup: Setup) -> None:
    """Six views, from their outputs to the merged detections."""
    table('Test-time augmentation, FCOS, 6 views', 'Merge', 'Stock, ms', 'Twin, ms', 'Speed-up')
    head = zoo.build('FCOSHead')
    outputs, metas = zip(*(_inputs(head, setup, view) for view in range(6)))
    views = list(outputs), [meta for (meta,) in metas]
    by_nms = None if zoo.MMDET2 else dict(nms=_HARD, max_per_img=100)
    stock = partial(view_merger(head, 'DetTTAModel', by_nms), *views)
    finished = [
        zoo.unpack(zoo.predict(head, *view, rescale=True)[0]) for view in zip(outputs, metas)
    ]
    fused = weighted_boxes_fusion(*zip(*((r.boxes / 2048, r.scores, r.labels) for r in finished)))
    cases = {
        'nms': (by_nms, zoo.unpack(stock())),
        'wbf': (
            dict(nms=dict(type='wbf', conf_type='avg')),
            zoo.Result(fused[0][:100] * 2048, fused[1][:100], fused[2][:100]),
        ),
    }
    for case, (tta_cfg, expected) in cases.items():
        twin = partial(view_merger(zoo.build_twin('FCOSHead'), 'PostProcTTAModel', tta_cfg), *views)
        require_equal(case, zoo.mismatch(zoo.unpack(twin()), expected))
        ms = race(dict(stock=stock, twin=twin), setup)
        row(case, ms['stock'], ms['twin'], times(ms['stock'] / ms['twin']))
