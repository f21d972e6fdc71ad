"""Graphs in ONNX Runtime against PyTorch, on other inputs than they were traced on."""

import numpy as np
import onnx
import pytest
import torch
from bench import row_heads, zoo
from bench.export import HeadGraph
from bench.heads import mapped
from bench.scenes import head_outputs
from graphs import assert_agrees, graph_of
from mmdet.models import FCOSHead
from toy import BATCH_HOOK, METAS, fcos, scene

from mmdet_postproc import OptionError, PostProcMixin
from mmdet_postproc.heads.processor import PostProcessor

pytestmark = pytest.mark.filterwarnings('ignore')
HARD, SOFT = dict(type='nms', iou_threshold=0.5), dict(type='soft_nms', method='gaussian')
TUNED = dict(
    fusion='power',
    exponents=(1.4, 0.6),
    consensus=0.4,
    voting='score',
    calibration=[(0.2, 0.5)],
    box_correction=[(-0.2, -0.1, 0.3, 0.4), (0, 0, 0, 0), (0.1, 0, -0.1, 0.2)],
)
OPTIONS = {
    'tuned': dict(nms=SOFT, postproc=dict(TUNED, max_candidates=150, conf_thr=0.1)),
    'selection': dict(
        nms_pre=7, postproc=dict(fusion='sqrt', threshold_on='fused', topk_on='fused')
    ),
    'one label': dict(nms=None, min_bbox_size=9, postproc=dict(multi_label=False, fusion='none')),
    'no limits': dict(
        nms=dict(HARD, class_agnostic=True, offset=1), nms_pre=None, max_per_img=None
    ),
    'groups': dict(max_per_img=6, postproc=dict(class_groups=[[0, 2]], max_per_class=[1, 2, 9])),
    'per class': dict(
        nms=dict(HARD, iou_threshold=[0.3, 0.5, 0.7], metric='diou', score_threshold=0.1),
        postproc=dict(conf_thr=[0.3, 0.1, 0.2], max_per_class=3, voting='paa'),
    ),
    'classes': dict(postproc=dict(keep_classes=[2], merge_classes={2: [0]}, conf_thr=[0, 0, 0.1])),
    'one correction': dict(postproc=dict(box_correction=(-0.2, -0.1, 0.3, 0.4))),
    'linear': dict(nms=dict(type='soft_nms', metric='ios', max_num=20, class_agnostic=True)),
    'naive': dict(nms=dict(type='soft_nms', method='naive'), max_per_img=None),
    'matrix': dict(nms=dict(type='matrix_nms')),
    'linear matrix': dict(nms=dict(type='matrix_nms', kernel='linear', class_agnostic=True)),
}
#: The heads and options that run on every stack, as each torch has an exporter of its own.
EVERYWHERE = 'GFLHead tuned classes'


def with_class_maps(head, outputs, change):
    """The outputs with other class values. They are a part of the only maps on YOLOv3."""
    outputs = mapped(torch.clone, outputs)
    family = PostProcessor(head).family
    absent = [None] * (len(family.parameters[BATCH_HOOK].outputs) - len(outputs))
    own = family.outputs(*outputs, *absent)
    for level in range(len(own.cls.levels)):
        values = own.cls.grid(level, own.anchors(level))[..., : head.num_classes]
        values.copy_(change(values))
        if own.factor is not None:
            own.factor.grid(level, own.anchors(level)).abs_()
    return outputs


def assert_follows_its_inputs(head, graph=None):
    graph = graph or graph_of(head)
    assert assert_agrees(graph, head, scene(head), METAS) > 0
    three = [zoo.meta(96, 50), zoo.meta(70, 64), zoo.meta(30, 30, (2, 2))]
    others = head_outputs(head, (96, 64), 20, seed=1, batch=3)
    assert assert_agrees(graph, head, others, three) > 0
    nothing = with_class_maps(head, others, lambda values: values * 0 - 30)
    assert assert_agrees(graph, head, nothing, three) == 0
    torch.manual_seed(0)
    small = head_outputs(head, (32, 64), 40, seed=2)
    every = with_class_maps(head, small, lambda values: 0.5 + torch.rand(values.shape) / 2)
    assert assert_agrees(graph, head, every, [zoo.meta(32, 60)]) > 0


def cases(names):
    return [
        pytest.param(n, marks=[pytest.mark.one_stack] * (n not in EVERYWHERE.split()))
        for n in names
    ]


def has_masks(name):
    return zoo.TWINS[f'PostProc{name}'].postproc_profile.family.carries_fields


@pytest.mark.parametrize('name', cases(name for name in zoo.HEADS if not has_masks(name)))
def test_every_box_head(name):
    assert_follows_its_inputs(zoo.build_twin(name, num_classes=4))


@pytest.mark.parametrize('name', cases(OPTIONS))
def test_every_option(name):
    head = fcos(**OPTIONS[name])
    graph = HeadGraph.of(head, head_outputs(head, (64, 96), 2, seed=0), opset=11)
    onnx.checker.check_model(onnx.load_from_string(graph.model))
    assert_follows_its_inputs(head, graph)


@pytest.mark.one_stack
@pytest.mark.parametrize('name', ['YOLOV3Head', 'PAAHead', 'SABLRetinaHead'])
def test_head_specific_nms_pre_scopes(name):
    cfg = dict(nms_pre=9, postproc=dict(topk_on='fused', threshold_on='fused'))
    assert_follows_its_inputs(zoo.build_twin(name, cfg, num_classes=4))


@pytest.mark.one_stack
@pytest.mark.parametrize('name', ['RetinaHead', 'SSDHead', 'YOLOV3Head'])
def test_merged_and_kept_classes_with_anchors_or_a_softmax(name):
    cfg = dict(postproc=dict(keep_classes=[1, 3], merge_classes={1: [0]}))
    assert_follows_its_inputs(zoo.build_twin(name, cfg, num_classes=4))


@pytest.mark.one_stack
def test_rows_are_padded_with_the_score_0_and_the_label_minus_1():
    head = fcos(max_per_img=50)
    graph = graph_of(head)
    dets, labels = graph.session.run(None, graph.feeds(scene(head, objects=1), METAS))
    assert (dets.shape, dets.dtype, labels.dtype) == ((2, 50, 5), np.float32, np.int64)
    assert (labels == -1).any()
    assert ((labels == -1) == (dets == 0).all(2)).all()


def mine(decode, **body):
    kind = type('Mine', (FCOSHead, PostProcMixin), dict(body, postproc_decode=decode))
    return fcos(kind)


@pytest.mark.one_stack
def test_what_a_users_class_declares_is_exported():
    def decode(self, picks):
        boxes = self.bbox_coder.decode(picks.priors, picks.preds * self.scales[0].scale)
        boxes[:, :2] -= picks.strides
        boxes[:, 0::2].clamp_(min=0, max=picks.img_shape[1])
        boxes[..., 1] = 1
        return boxes, (picks.preds[:, 0] / 9).sigmoid()

    assert_follows_its_inputs(mine(decode, postproc_defaults=dict(fusion='sqrt', voting='score')))


@pytest.mark.parametrize(
    'frozen',
    [
        lambda boxes, picks: boxes.clamp(max=int(picks.img_shape[1])),
        lambda boxes, picks: torch.from_numpy(boxes.numpy() + 1),
        lambda boxes, picks: boxes + len(boxes),
    ],
)
def test_decoding_that_a_trace_would_freeze_is_refused(frozen):
    head = mine(lambda self, picks: frozen(picks.priors.repeat(1, 2) + picks.preds, picks))
    with pytest.raises(OptionError, match='Mine.postproc_decode cannot be exported'):
        graph_of(head)


@pytest.mark.one_stack
@pytest.mark.parametrize('name', ['DETRHead', 'DeformableDETRHead'])
@pytest.mark.parametrize(
    'options',
    [
        {},
        dict(nms=SOFT, score_thr=0.1, postproc=dict(voting='score')),
        dict(score_thr=0.01, postproc=dict(keep_classes=[1, 5], merge_classes={1: [2, 7]})),
    ],
)
def test_query_heads(name, options):
    head = row_heads.build_query(name, True, **options)
    graph = HeadGraph.of(head, row_heads.query_outputs(head, 120, seed=0))
    assert assert_agrees(graph, head, row_heads.query_outputs(head, 120, 1, batch=2), METAS) > 0
