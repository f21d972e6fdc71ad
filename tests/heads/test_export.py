"""Tracing, export and compilation never drop an option or freeze a result."""

import io
import re
import sys

import pytest
import torch
from bench import zoo
from bench.heads import mapped
from toy import BATCH_HOOK, METAS, assert_identical, fcos, only_mmdet2, results, scene

from mmdet_postproc import OptionError
from mmdet_postproc.heads.engine import BaseDenseHead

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


def test_onnx_export():
    def outcome(head):
        keys = dict(dynamo=False) if torch.__version__ >= '2.5' else {}
        file = io.BytesIO()
        try:
            torch.onnx.export(Wrapped(head), random_outputs(0), file, opset_version=11, **keys)
        except Exception as error:  # without mmdeploy, stock mmdet 3 cannot export its heads
            return type(error)
        return re.findall(rb'"[\x03-\x14]([A-Z][A-Za-z]+)', file.getvalue())  # the operators

    assert outcome(fcos()) == outcome(fcos('FCOSHead')) != []
    assert outcome(fcos(postproc=dict(fusion='sqrt'))) is OptionError


@pytest.mark.parametrize('name', ['FCOSHead', 'YOLOXHead', 'YOLOV3Head'])
def test_a_rewritten_stock_method_runs_as_under_mmdeploy(name, monkeypatch):
    head = zoo.build_twin(name)
    outputs = scene(head)
    owner = BaseDenseHead if name == 'FCOSHead' else type(head).__bases__[0]
    monkeypatch.setattr(owner, BATCH_HOOK, lambda *args, **kwargs: 'rewritten')
    assert zoo.predict(head, outputs, METAS) == 'rewritten'
    for test_cfg in (*BEYOND_STOCK, dict(nms=dict(type='soft_nms'))):
        with pytest.raises(OptionError, match='cannot be traced or exported with'):
            zoo.predict(zoo.build_twin(name, test_cfg), outputs, METAS)


@only_mmdet2
def test_the_onnx_export_method():
    metas = [dict(img_shape_for_onnx=torch.tensor([40, 40]))]
    ours, theirs = (
        head.onnx_export(*random_outputs(0), metas, with_nms=False)
        for head in (fcos(), fcos('FCOSHead'))
    )
    assert all(map(torch.equal, ours, theirs))
    for test_cfg in BEYOND_STOCK:
        with pytest.raises(OptionError, match='cannot be traced or exported with'):
            fcos(**test_cfg).onnx_export(*random_outputs(0), metas)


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
