"""Tracing, export and compilation never drop an option or freeze a result."""

import io
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from bench import zoo
from bench.heads import mapped
from mmdet.models import FCOSHead
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from toy import BATCH_HOOK, METAS, assert_identical, fcos, flat, only_mmdet2, results, scene

from mmdet_postproc import OptionError, PostProcMixin

pytestmark = pytest.mark.filterwarnings('ignore')
BEYOND_STOCK = [
    dict(postproc=dict(max_per_class=1)),
    dict(nms=dict(type='wbf')),
    dict(nms=dict(type='nms', iou_threshold=0.5, metric='diou')),
]


class Wrapped(torch.nn.Module):
    def __init__(self, head):
        super().__init__()
        self.head = head

    def forward(self, *outputs):
        result = zoo.predict(self.head, outputs, METAS[:1])[0]
        return result if zoo.MMDET2 else (result.bboxes, result.scores, result.labels)


def random_outputs(seed):
    torch.manual_seed(seed)
    return tuple([torch.randn(1, channels, 5, 5) + 1] for channels in (3, 4, 1))


@pytest.mark.parametrize('name', zoo.HEADS)
def test_a_trace_follows_new_inputs_as_the_stock_heads_does(name):
    stock, twin = zoo.build(name), zoo.build_twin(name)
    twin.loss_cls = stock.loss_cls
    first, second = (mapped(lambda t: t[:1].clone(), scene(stock, seed)) for seed in (0, 1))
    traces = [torch.jit.trace(Wrapped(h), first, check_trace=False) for h in (twin, stock)]
    ours, theirs = ([n.kind() for n in trace.inlined_graph.nodes()] for trace in traces)
    assert ours == theirs
    if name == 'FCOSHead':
        assert all(map(torch.equal, traces[0](*second), traces[1](*second)))


@pytest.mark.parametrize('test_cfg', BEYOND_STOCK)
def test_other_options_cannot_be_traced(test_cfg):
    with pytest.raises(OptionError, match='cannot be traced or exported with'):
        torch.jit.trace(Wrapped(fcos(**test_cfg)), random_outputs(0))


def shifted(self, picks):
    return torch.cat((picks.priors, picks.priors + 16), 1)


OWN_DECLARATIONS = {
    'postproc_decode': dict(postproc_decode=shifted),
    'postproc_activation': dict(postproc_activation='none'),
    'fusion': dict(postproc_defaults=dict(fusion='sqrt')),
    'multi_label': dict(postproc_defaults=dict(multi_label=False)),
    'voting': dict(postproc_defaults=dict(voting='score')),
}


def declaring(name):
    return fcos(type('Mine', (FCOSHead, PostProcMixin), OWN_DECLARATIONS[name]))


@pytest.mark.parametrize('name', OWN_DECLARATIONS)
def test_what_a_class_declares_is_not_lost_in_a_trace(name):
    with pytest.raises(OptionError, match=f'cannot be traced or exported with {name}'):
        torch.jit.trace(Wrapped(declaring(name)), random_outputs(0))


def test_options_count_by_their_values_and_not_by_their_keys():
    spelled_out = fcos(postproc=dict(fusion='power', conf_thr=None, multi_label=True))
    trace = torch.jit.trace(Wrapped(spelled_out), random_outputs(0), check_trace=False)
    expected = Wrapped(fcos('FCOSHead'))(*random_outputs(1))
    assert all(map(torch.equal, trace(*random_outputs(1)), expected))
    yolox = zoo.build_twin('YOLOXHead', dict(max_per_img=3))  # a key that stock YOLOX never reads
    with pytest.raises(OptionError, match='exported with max_per_img'):
        torch.jit.trace(Wrapped(yolox), scene(yolox))


def test_a_profiler_round_the_stock_method_changes_nothing(monkeypatch):
    original = getattr(BaseDenseHead, BATCH_HOOK)
    expected = results(declaring('postproc_decode'), scene(fcos()))
    monkeypatch.setattr(BaseDenseHead, BATCH_HOOK, lambda *a, **k: original(*a, **k))
    assert_identical(results(declaring('postproc_decode'), scene(fcos())), expected)


def in_onnx_runtime(module, traced_on, run_on, **keys):
    file, names = io.BytesIO(), [f'map{i}' for i in range(len(flat(run_on)))]
    keys.update(dict(dynamo=False) if torch.__version__ >= '2.5' else {})
    torch.onnx.export(module, traced_on, file, opset_version=11, input_names=names, **keys)
    session = onnxruntime.InferenceSession(file.getvalue(), providers=['CPUExecutionProvider'])
    given = dict(zip(names, (tensor.numpy() for tensor in flat(run_on))))
    return session.run(None, {port.name: given[port.name] for port in session.get_inputs()})


def test_an_onnx_graph_follows_new_inputs():
    head = fcos(nms=None, nms_pre=20, max_per_img=10)
    graph = in_onnx_runtime(Wrapped(head), random_outputs(0), random_outputs(1))
    expected = Wrapped(head)(*random_outputs(1))
    assert len(graph[0]) == 10
    for ours, theirs in zip(graph, expected):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    with pytest.raises(OptionError, match='exported with fusion'):
        in_onnx_runtime(Wrapped(declaring('fusion')), random_outputs(0), random_outputs(1))


@pytest.fixture(scope='module')
def mmdeploy():
    """A context in which mmdeploy has put its own methods in place of mmdet's."""
    pytest.importorskip('mmdeploy', reason='mmdeploy has no release for this stack')
    from mmdeploy.codebase import import_codebase
    from mmdeploy.core import RewriterContext
    from mmdeploy.utils import Codebase

    import_codebase(Codebase.MMDET)
    limits = dict(score_threshold=0.05, iou_threshold=0.5, max_output_boxes_per_class=200)
    limits.update(confidence_threshold=0.005, pre_top_k=5000, keep_top_k=100)
    config = dict(
        onnx_config=dict(input_shape=None, output_names=['dets', 'labels']),
        codebase_config=dict(type='mmdet', task='ObjectDetection', post_processing=limits),
        backend_config=dict(type='onnxruntime'),
    )
    return lambda: RewriterContext(zoo.Config(config), backend='onnxruntime', opset=11)


class Deployed(Wrapped):
    def forward(self, *outputs):
        return zoo.predict(self.head, outputs, [dict(METAS[0], img_shape=(120, 155))])[:2]


def test_under_mmdeploy_a_twin_exports_as_its_stock_head_does(mmdeploy):
    names = ['FCOSHead', 'GFLHead', 'PAAHead', 'YOLOXHead', 'YOLOV3Head']
    names += [] if zoo.MMDET2 else ['RTMDetSepBNHead']
    keys = {} if zoo.MMDET2 else dict(autograd_inlining=False)
    heads = [(zoo.build_twin(name), zoo.build(name)) for name in names]
    scenes = [[mapped(lambda t: t[:1], scene(head, seed)) for seed in (0, 1)] for head, _ in heads]
    with mmdeploy():
        for pair, inputs in zip(heads, scenes):
            ours, theirs = (in_onnx_runtime(Deployed(head), *inputs, **keys) for head in pair)
            assert ours[0][..., 4].max() > 0.05
            assert all(map(np.array_equal, ours, theirs))


def test_under_mmdeploy_nothing_is_left_out(mmdeploy):
    hard = dict(type='nms', iou_threshold=0.5)
    beyond = [dict(hard, class_agnostic=True), dict(hard, max_num=3), dict(type='soft_nms'), None]
    beyond = [*BEYOND_STOCK, *(dict(nms=nms) for nms in beyond), dict(min_bbox_size=8)]
    heads = [zoo.build_twin(name, cfg) for name in ('PAAHead', 'YOLOV3Head') for cfg in beyond]
    jobs = [(head, scene(head)) for head in (*heads, *map(declaring, OWN_DECLARATIONS))]
    with mmdeploy():
        for head, outputs in jobs:
            with pytest.raises(OptionError, match='cannot be traced or exported with'):
                zoo.predict(head, outputs, METAS)


@only_mmdet2
def test_the_onnx_export_method():
    metas = [dict(img_shape_for_onnx=torch.tensor([40, 40]))]
    ours, theirs = (
        head.onnx_export(*random_outputs(0), metas, with_nms=False)
        for head in (fcos(), fcos('FCOSHead'))
    )
    assert all(map(torch.equal, ours, theirs))
    for head in (*(fcos(**cfg) for cfg in BEYOND_STOCK), *map(declaring, OWN_DECLARATIONS)):
        with pytest.raises(OptionError, match='cannot be traced or exported with'):
            head.onnx_export(*random_outputs(0), metas)


@pytest.mark.skipif(
    not hasattr(torch, 'compile') or sys.platform == 'win32', reason='needs torch 2'
)
@pytest.mark.parametrize('name', ['FCOSHead', 'YOLOXHead'])
def test_compiled_results_are_right(name):
    head = zoo.build_twin(name, dict(postproc=dict(max_per_class=1)))

    @torch.compile(backend='eager')
    def compiled(outputs):
        doubled = [[level * 1 for level in levels] for levels in outputs]
        return head.predict_by_feat(*doubled, batch_img_metas=METAS)

    for seed in range(3):
        outputs = scene(head, seed)
        assert_identical(list(map(zoo.unpack, compiled(outputs))), results(head, outputs))
