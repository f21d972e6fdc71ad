"""Exported post-processing in ONNX Runtime, beside mmdeploy's graph for the stock head."""

from __future__ import annotations

import functools
import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Callable, NamedTuple, Sequence
from unittest import mock

import numpy as np
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import Tensor

from mmdet_postproc import runtime
from mmdet_postproc.export.compat import prepared
from mmdet_postproc.export.onnx_file import OPSET, OUTPUTS, session, to_onnx
from mmdet_postproc.heads.query.families import Query
from mmdet_postproc.heads.tensors import map_tensors
from mmdet_postproc.heads.tracing.batch import Frames
from mmdet_postproc.heads.tracing.route import FRAMES

from . import zoo
from .heads import FULL_SIZE, SOFT_NMS
from .scenes import SCENES, head_outputs
from .timing import Setup, race, require_equal, row, table, times

#: What ``tune --objective map`` usually writes.
TUNED = dict(consensus=0.5, voting='score', calibration=[(0.2, 0.4), (0.5, 0.8)])


def named_maps(outputs: Any) -> dict[str, Tensor]:
    maps: list[Any] = []
    map_tensors(maps.append, outputs)  # type: ignore[arg-type]
    return {f'map{i}': tensor for i, tensor in enumerate(maps)}


class _FromMaps(torch.nn.Module):
    """Takes the maps one by one, and hands them to ``predict`` as the head's ``forward`` would."""

    def __init__(self, like: Any, predict: Callable[..., Any]) -> None:
        super().__init__()
        self.like, self.predict = like, predict

    def forward(self, *inputs: Tensor) -> Any:
        rest = iter(inputs)
        outputs = map_tensors(lambda _: next(rest), self.like)
        return self.predict(outputs, *rest)


def _frames(metas: Sequence[Any]) -> dict[str, Tensor]:
    keys = ('img_shape', 'scale_factor')
    return {key: torch.tensor(np.float32([meta[key][:2] for meta in metas])) for key in keys}


class HeadGraph(NamedTuple):
    """The post-processing alone. The batch and every map's size are dynamic."""

    model: bytes
    session: Any

    @classmethod
    def of(cls, head: Any, outputs: Any, opset: int = OPSET) -> HeadGraph:
        meta = zoo.meta(64, 96)

        def predict(outputs: Any, *frames: Tensor) -> Any:
            return zoo.predict(head, outputs, [{**meta, FRAMES: Frames(*frames)}])

        return cls.traced(
            predict,
            outputs,
            _frames([meta]),
            opset,
            issubclass(head.postproc_profile.family, Query),
        )

    @classmethod
    def traced(
        cls,
        predict: Any,
        outputs: Any,
        more: dict[str, Tensor],
        opset: int,
        has_layers: bool = False,
    ) -> HeadGraph:
        maps = named_maps(outputs)
        sides = (0, 2, 3) if not has_layers else (1,)
        axes = {name: {i: f'{name}_{i}' for i in sides} for name in maps}
        axes.update({name: {0: 'batch'} for name in more})
        axes.update({name: {0: 'batch', 1: 'count'} for name in ('dets', 'labels')})
        model = to_onnx(_FromMaps(outputs, predict), {**maps, **more}, axes, opset)
        return cls(model, session(model))

    def feeds(self, outputs: Any, metas: Sequence[Any]) -> dict[str, np.ndarray]:
        given = {**named_maps(outputs), **_frames(metas)}
        return {port.name: given[port.name].numpy() for port in self.session.get_inputs()}

    def detections(self, outputs: Any, metas: Sequence[Any]) -> list[zoo.Result]:
        found = zip(*self.session.run(None, self.feeds(outputs, metas)))
        return [zoo.Result(d[c >= 0, :4], d[c >= 0, 4], c[c >= 0]) for d, c in found]


def deploy_config(**changes: Any) -> Any:
    """mmdeploy's settings for detection in ONNX Runtime at any size. Its wheel has no configs."""
    limits = dict(score_threshold=0.05, iou_threshold=0.5, max_output_boxes_per_class=200)
    limits.update(
        confidence_threshold=0.005, pre_top_k=5000, keep_top_k=100, background_label_id=-1
    )
    axes = {name: {0: 'batch', 1: 'num_dets'} for name in OUTPUTS}
    onnx = dict(
        type='onnx',
        opset_version=11,
        input_names=['input'],
        output_names=list(OUTPUTS),
        input_shape=None,
        optimize=True,
        keep_initializers_as_inputs=False,
        dynamic_axes=dict(axes, input={0: 'batch', 2: 'height', 3: 'width'}),
    )
    codebase = dict(type='mmdet', task='ObjectDetection', post_processing=limits)
    parts = dict(
        onnx_config=onnx, codebase_config=codebase, backend_config=dict(type='onnxruntime')
    )
    return zoo.Config({**parts, **changes})


def rewriting(config: Any) -> Any:
    """A context in which mmdeploy has put its own methods in place of mmdet's."""
    from mmdeploy.codebase import import_codebase
    from mmdeploy.core import RewriterContext
    from mmdeploy.utils import Codebase

    import_codebase(Codebase.MMDET)
    return RewriterContext(config, backend=config.backend_config.type, opset=11)


def _mmdeploys_graph(stock: Any, outputs: Any, size: tuple[int, int]) -> HeadGraph:
    def predict(outputs: Any, img_shape: Tensor) -> Any:
        return zoo.predict(stock, outputs, [dict(img_shape=img_shape[0])])

    export = torch.onnx.export
    keys = {} if zoo.MMDET2 else dict(autograd_inlining=False)  # or torch 2.1 fails on its NMS
    with rewriting(deploy_config()), mock.patch(
        'torch.onnx.export', functools.partial(export, **keys)
    ):
        return HeadGraph.traced(predict, outputs, dict(img_shape=torch.tensor([size]).float()), 11)


def exported(setup: Setup) -> None:
    """Exported post-processing in ONNX Runtime, beside mmdeploy's graph for the stock head."""
    has_mmdeploy = importlib.util.find_spec('mmdeploy') is not None
    variants = {
        'stock': {},
        'Soft-NMS': dict(nms=SOFT_NMS),
        'tuned': dict(nms=SOFT_NMS, postproc=TUNED),
    }
    columns = [f'{name}, ms' for name in ('mmdeploy', *variants)]
    table('ONNX Runtime, 800x1216', 'Head', 'Scene', *columns, 'Stock, speed-up', 'Tuned, cost')
    size = (96, 128) if setup.quick else FULL_SIZE
    metas = [zoo.meta(*size)]
    for name in ('FCOSHead', 'RetinaHead')[: 1 if setup.quick else 2]:
        stock = zoo.build(name)
        example = head_outputs(stock, (96, 128), 7, setup.seed)
        heads = {variant: zoo.build_twin(name, cfg) for variant, cfg in variants.items()}
        graphs = {variant: HeadGraph.of(head, example) for variant, head in heads.items()}
        if has_mmdeploy:
            graphs['mmdeploy'] = _mmdeploys_graph(stock, example, (96, 128))
        for scene, (objects, _) in list(SCENES.items())[:2]:
            outputs = head_outputs(stock, size, objects, setup.seed)
            for variant, head in heads.items():
                expected = zoo.unpack(zoo.predict(head, outputs, metas, rescale=True)[0])
                found = graphs[variant].detections(outputs, metas)[0]
                require_equal(f'{name}, {scene}, {variant}', zoo.mismatch(found, expected, 100))
            runs = {
                variant: functools.partial(graph.session.run, None, graph.feeds(outputs, metas))
                for variant, graph in graphs.items()
            }
            ms = race(runs, setup)
            theirs = ms.get('mmdeploy')
            ratios = (theirs / ms['stock'], ms['tuned'] / theirs) if theirs else ()
            row(name, scene, theirs, *map(ms.get, variants), *map(times, ratios))


_PEAK = """
import re, sys, time, numpy, onnxruntime
def peak():
    return int(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1]) / 1024
options = onnxruntime.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = 1, 3
session = onnxruntime.InferenceSession(sys.argv[1], options, providers=['CPUExecutionProvider'])
feeds = dict(numpy.load(sys.argv[2]))
before, start = peak(), time.perf_counter()
session.run(None, feeds)
print(peak() - before, 1e3 * (time.perf_counter() - start))
"""


def memory(setup: Setup) -> None:
    """What one run of an exported graph adds to the peak memory, at RTMDet's own test_cfg."""
    table('nms_pre=30000, score_thr=0.001, 640x640', 'Options', 'Peak, MB', 'Time, ms')
    size = (64, 64) if setup.quick else (640, 640)
    limits, metas = dict(nms_pre=30000, score_thr=0.001, max_per_img=300), [zoo.meta(*size)]
    name = 'RetinaHead' if zoo.MMDET2 else 'RTMDetSepBNHead'
    for variant, cfg in dict(stock={}, tuned=dict(nms=SOFT_NMS, postproc=TUNED)).items():
        head = zoo.build_twin(name, {**limits, **cfg})
        graph = HeadGraph.of(head, head_outputs(head, (64, 64), 7, setup.seed))
        outputs = head_outputs(head, size, 60, setup.seed)
        expected = zoo.unpack(zoo.predict(head, outputs, metas, rescale=True)[0])
        require_equal(variant, zoo.mismatch(graph.detections(outputs, metas)[0], expected, 300))
        with tempfile.TemporaryDirectory() as folder:
            model, feeds = Path(folder, 'model.onnx'), Path(folder, 'feeds.npz')
            model.write_bytes(graph.model)
            np.savez(feeds, **graph.feeds(outputs, metas))
            printed = subprocess.check_output([sys.executable, '-c', _PEAK, model, feeds])
        row(variant, *map(float, printed.split()))


def mean_ap(graph: Path, config: Any, runner: str) -> float:
    """COCO's box mAP of an exported detector on the config's test split, by pycocotools."""
    if runner == 'openvino':
        import openvino

        # On some processors it would otherwise compute in bfloat16.
        compiled = openvino.Core().compile_model(graph, 'CPU', {'INFERENCE_PRECISION_HINT': 'f32'})
        run = lambda feeds: compiled(feeds).to_tuple()  # noqa: E731
    else:
        run = functools.partial(session(graph.read_bytes()).run, None)
    split, detector, entries = runtime.Split(config, 'test'), runtime.build_detector(config), []
    truth = COCO(split.annotation_files[0])
    categories = truth.getCatIds(catNms=split.class_names)
    for sample in split.samples:
        inputs = prepared(config, detector, sample.path)
        (dets,), (labels,) = run({name: part.numpy() for name, part in inputs._asdict().items()})
        for (x1, y1, x2, y2, score), label in zip(dets[labels >= 0].tolist(), labels):
            found = dict(
                bbox=[x1, y1, x2 - x1, y2 - y1], score=score, category_id=categories[label]
            )
            entries.append(dict(found, image_id=sample.coco_id))
    evaluation = COCOeval(truth, truth.loadRes(entries), 'bbox')
    evaluation.params.maxDets = [100, 300, 1000]  # as mmdet's
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    return float(evaluation.stats[0])
