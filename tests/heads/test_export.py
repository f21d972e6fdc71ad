"""Tracing, export and compilation never drop an option or freeze a result."""

import io
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from bench import row_heads, zoo
from bench.export import deploy_config, rewriting
from bench.heads import mapped
from bench.stand_in import DEVICE, OnDevice, moved
from mmdet.models import FCOSHead
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from toy import (
    BATCH_HOOK,
    METAS,
    assert_identical,
    fcos,
    flat,
    only_mmdet2,
    only_mmdet3,
    results,
    scene,
)

from mmdet_postproc import OptionError, PostProcMixin
from mmdet_postproc.heads.hooks import PREDICT

pytestmark = pytest.mark.filterwarnings('ignore')
WBF = dict(nms=dict(type='wbf'))
BEYOND_STOCK = [
    dict(postproc=dict(max_per_class=1)),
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


def assert_close(ours, theirs):
    assert len(theirs[0]) > 0
    for a, b in zip(ours, theirs):
        np.testing.assert_allclose(a, b, atol=1e-4)


def assert_a_trace_follows_new_inputs(head):
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(Wrapped(head), random_outputs(0), check_trace=False), file)
    trace = torch.jit.load(io.BytesIO(file.getvalue()))
    assert_close(trace(*random_outputs(1)), Wrapped(head)(*random_outputs(1)))


@pytest.mark.parametrize('test_cfg', [{}, *BEYOND_STOCK])
def test_a_trace_carries_the_options(test_cfg):
    assert_a_trace_follows_new_inputs(fcos(**test_cfg))


def test_options_without_a_tensor_form_cannot_be_traced():
    with pytest.raises(OptionError, match=r'cannot be traced or exported with nms\.type.*wbf'):
        torch.jit.trace(Wrapped(fcos(**WBF)), random_outputs(0))


@only_mmdet3
def test_a_head_with_masks_is_traced_as_the_stock_head_is():
    stock, twin = zoo.build('CondInstBboxHead'), zoo.build_twin('CondInstBboxHead')
    outputs = mapped(lambda t: t[:1].clone(), scene(stock))
    traces = [torch.jit.trace(Wrapped(h), outputs, check_trace=False) for h in (twin, stock)]
    ours, theirs = ([n.kind() for n in trace.inlined_graph.nodes()] for trace in traces)
    assert ours == theirs
    twin.test_cfg.postproc = dict(max_per_class=1)
    with pytest.raises(OptionError, match='exported with max_per_class.*masks'):
        torch.jit.trace(Wrapped(twin), outputs)


def test_an_override_that_skips_the_plugin_loses_no_option_in_a_trace():
    def skipping(self, *args, **kwargs):
        return [torch.zeros(1)]

    head = fcos(type('Mine', (FCOSHead, PostProcMixin), {BATCH_HOOK: skipping}), **BEYOND_STOCK[0])
    head.requires_grad_(False)
    with pytest.raises(OptionError, match=f'exported with max_per_class.*its own {BATCH_HOOK}'):
        torch.jit.trace(
            lambda feature: getattr(head, PREDICT)([feature], []), torch.ones(1, 1, 5, 5)
        )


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


@pytest.mark.one_stack
@pytest.mark.parametrize('name', OWN_DECLARATIONS)
def test_what_a_class_declares_is_not_lost_in_a_trace(name):
    assert_a_trace_follows_new_inputs(declaring(name))


def test_a_profiler_around_the_stock_method_changes_nothing(monkeypatch):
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
    for head in (fcos(nms_pre=20, max_per_img=10), declaring('fusion')):
        graph = in_onnx_runtime(Wrapped(head), random_outputs(0), random_outputs(1))
        assert_close(graph, Wrapped(head)(*random_outputs(1)))


@pytest.fixture(scope='module')
def mmdeploy():
    """A context in which mmdeploy exports for a backend that the plugin's graph is not for."""
    pytest.importorskip('mmdeploy', reason='mmdeploy has no release for this stack')
    return lambda: rewriting(
        deploy_config(backend_config=dict(type='onnxruntime', precision='fp16'))
    )


class Deployed(Wrapped):
    def forward(self, *outputs):
        return zoo.predict(self.head, outputs, [dict(METAS[0], img_shape=(120, 155))])[:2]


def test_where_mmdeploys_code_runs_a_twin_exports_as_its_stock_head_does(mmdeploy):
    names = ['FCOSHead', 'YOLOV3Head']
    keys = {} if zoo.MMDET2 else dict(autograd_inlining=False)
    heads = [(zoo.build_twin(name), zoo.build(name)) for name in names]
    scenes = [[mapped(lambda t: t[:1], scene(head, seed)) for seed in (0, 1)] for head, _ in heads]
    with mmdeploy():
        for pair, inputs in zip(heads, scenes):
            ours, theirs = (in_onnx_runtime(Deployed(head), *inputs, **keys) for head in pair)
            assert ours[0][..., 4].max() > 0.05
            assert all(map(np.array_equal, ours, theirs))


@pytest.mark.parametrize('name', ['FCOSHead', 'GFLHead', 'RPNHead'])
def test_under_mmdeploy_the_results_are_on_the_models_device(name, mmdeploy):
    head = row_heads.build_rpn(True) if name == 'RPNHead' else zoo.build_twin(name)
    outputs = mapped(OnDevice, scene(head))
    with rewriting(deploy_config()):
        dets, labels = zoo.predict(moved(head), outputs, [dict(img_shape=(120, 155))])
    assert (dets.device, labels.device, len(dets)) == (DEVICE, DEVICE, 2)


def test_where_mmdeploys_code_runs_nothing_is_left_out(mmdeploy):
    hard = dict(type='nms', iou_threshold=0.5)
    beyond = [dict(hard, class_agnostic=True), dict(hard, max_num=3), dict(type='soft_nms'), None]
    beyond = [WBF, *BEYOND_STOCK, *(dict(nms=nms) for nms in beyond), dict(min_bbox_size=8)]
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
    with pytest.raises(OptionError, match='cannot be traced or exported with'):
        fcos(**WBF).onnx_export(*random_outputs(0), metas)

    class Exported(Wrapped):
        def forward(self, *outputs):
            return self.head.onnx_export(*outputs, metas)

    for head in (fcos(**BEYOND_STOCK[0]), declaring('postproc_decode')):
        dets, labels = in_onnx_runtime(Exported(head), random_outputs(0), random_outputs(1))
        assert_close((dets[labels >= 0], labels[labels >= 0]), Wrapped(head)(*random_outputs(1)))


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
