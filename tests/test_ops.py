"""The public functions against mmcv and ensemble-boxes, and on the inputs that those get wrong."""

import io
import subprocess
import sys

import ensemble_boxes
import mmcv.ops
import numpy as np
import pytest
import torch
from bench.scenes import clustered_boxes

from mmdet_postproc import InputError, ops
from mmdet_postproc.core import instances
from mmdet_postproc.core.stages import base

NMS = dict(type='nms', iou_threshold=0.5)
EVERY_TYPE = [None, NMS, dict(type='soft_nms'), dict(type='matrix_nms'), dict(type='wbf')]
CONF_TYPES = ['avg', 'max', 'box_and_model_avg', 'absent_model_aware_avg']
BOX = [10, 10, 50, 50]


def tensors(count=400, seed=0, classes=3):
    boxes, scores, labels = map(torch.from_numpy, clustered_boxes(count, seed, classes))
    return (boxes * 8).round() / 8, scores, labels  # these stay exact when mmcv shifts them


@pytest.mark.parametrize('seed', range(4))
@pytest.mark.parametrize(
    'cfg',
    [
        None,
        NMS,
        dict(NMS, class_agnostic=True),
        dict(NMS, offset=1, score_threshold=0.3, max_num=20),
        dict(type='soft_nms'),
        dict(type='soft_nms', method='naive', iou_threshold=0.6),
        dict(type='soft_nms', method='gaussian', sigma=0.3, min_score=0.04, offset=1),
    ],
)
def test_batched_nms_equals_mmcv(cfg, seed):
    inputs = tensors(20_000 if seed == 3 and cfg == NMS else 400, seed)
    dets, keep = ops.batched_nms(*inputs, cfg)
    expected_dets, expected_keep = mmcv.ops.batched_nms(*inputs, cfg)
    assert torch.equal(keep, expected_keep)
    assert torch.allclose(dets, expected_dets, rtol=1e-5)


@pytest.mark.parametrize('cfg', EVERY_TYPE)
@pytest.mark.parametrize('dtype', [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_float_types_and_empty_input(cfg, dtype):
    boxes, scores, labels = tensors()
    boxes, scores = boxes.to(dtype), scores.to(dtype)
    dets, keep = ops.batched_nms(boxes, scores, labels, cfg)
    expected = ops.batched_nms(boxes.float(), scores.float(), labels, cfg)
    assert torch.equal(dets, expected[0].to(dtype))
    assert torch.equal(keep, expected[1])
    dets, keep = ops.batched_nms(boxes[:0], scores[:0], labels[:0], cfg)
    assert (dets.shape, dets.dtype, keep.shape, keep.dtype) == ((0, 5), dtype, (0,), torch.int64)


def test_arrays_views_gradients_and_any_whole_labels():
    boxes, scores, labels = tensors()
    dets, keep = ops.batched_nms(boxes, scores, labels, NMS)
    frozen = boxes.numpy().copy()
    frozen.flags.writeable = False
    assert np.array_equal(ops.batched_nms(frozen, scores.tolist(), labels.numpy(), NMS)[0], dets)
    joined = torch.cat((boxes, scores[:, None]), 1).requires_grad_()
    for others in (labels.float(), labels.int(), (labels - 1) * (2**63 - 1)):
        again, kept = ops.batched_nms(joined[:, :4], joined[:, 4], others, NMS)
        assert torch.equal(kept, keep)
    again.sum().backward()
    assert joined.grad.sum() == dets.numel()


@pytest.mark.parametrize('rest', [(NMS, True), (dict(NMS, class_agnostic=True),), (None,)])
def test_idxs_may_be_none_where_mmcv_takes_that(rest):
    arguments = (*tensors()[:2], None, *rest)
    assert all(map(torch.equal, ops.batched_nms(*arguments), mmcv.ops.batched_nms(*arguments)))


class Calls(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def forward(self, boxes, scores, labels):
        if self.name == 'batched_nms':
            return ops.batched_nms(boxes, scores, labels, NMS)[0]
        return torch.from_numpy(ops.weighted_boxes_fusion([boxes], [scores], [labels])[0])


@pytest.mark.filterwarnings('ignore')
@pytest.mark.parametrize('name', ops.__all__)
def test_a_trace_is_refused(name):
    with pytest.raises(InputError, match=f'{name} cannot be traced'):
        torch.jit.trace(Calls(name), tensors())
    by_tracing = dict(dynamo=False) if torch.__version__ >= '2.5' else {}
    with pytest.raises(InputError, match=f'{name} cannot be traced'):
        torch.onnx.export(Calls(name), tensors(), io.BytesIO(), **by_tracing)


@pytest.mark.skipif(not hasattr(torch, 'compile'), reason='needs torch 2')
@pytest.mark.filterwarnings('ignore')
@pytest.mark.parametrize('name', ops.__all__)
def test_torch_compile_gives_the_eager_result(name):
    compiled = torch.compile(Calls(name), backend='eager')
    for seed in range(2):
        assert torch.equal(compiled(*tensors(seed=seed)), Calls(name)(*tensors(seed=seed)))


def test_the_result_does_not_depend_on_the_count():
    copies = torch.tensor([BOX] * 10_000).float(), torch.ones(10_000), torch.arange(10_000) % 80
    assert ops.batched_nms(*copies, NMS, class_agnostic=True)[1].tolist() == [0]
    assert len(ops.batched_nms(*copies, dict(NMS, class_agnostic=False), True)[1]) == 80


@pytest.mark.parametrize('thresholds', [[0.5, 1], [0.5, 1, 0.2], {1: 1, 9: 0, 'default': 0.5}])
def test_a_threshold_for_each_class(thresholds):
    cfg = dict(iou_threshold=thresholds)
    assert ops.batched_nms([BOX] * 4, [0.9] * 4, [0, 0, 1, 1], cfg)[1].tolist() == [0, 2, 3]


def test_operators_of_mmcv_and_in_its_style():
    inputs = tensors()
    expected = ops.batched_nms(*inputs, NMS)[1]
    for operator in (mmcv.ops.nms, lambda b, s, iou_threshold: mmcv.ops.nms(b, s, iou_threshold)):
        assert torch.equal(ops.batched_nms(*inputs, dict(NMS, type=operator))[1], expected)
    rotated = torch.cat((inputs[0][:, :2], torch.rand(400, 3) * 40), 1), *inputs[1:]
    cfg = dict(type='nms_rotated', iou_threshold=0.1)
    assert all(
        map(torch.equal, ops.batched_nms(*rotated, cfg), mmcv.ops.batched_nms(*rotated, cfg))
    )


@pytest.mark.parametrize(
    'arguments, message',
    [
        (([BOX], [0.5, 0.4], [0], NMS), 'shapes'),
        (([BOX[:3]], [0.5], [0], NMS), 'shapes'),
        (([BOX], [0.5], [0.5], NMS), 'whole numbers'),
        (([BOX], [0.5], [-1], dict(iou_threshold=[0.5, 0.5])), 'labels from 0'),
        (([BOX], [0.5], [2], dict(iou_threshold=[0.5, 0.5])), '2 entries'),
        (([BOX], [0.5], None, NMS), 'class_agnostic'),
        (([BOX], [0.5], None, dict(iou_threshold=[0.5, 0.1]), True), 'one iou_threshold'),
        (([BOX], [-0.5], [0], dict(type='wbf')), 'negative'),
    ],
)
def test_batched_nms_refuses(arguments, message):
    with pytest.raises(InputError, match=message):
        ops.batched_nms(*arguments)


@pytest.mark.parametrize('cfg', EVERY_TYPE[1:])
def test_half_a_million_copies_of_one_box_are_not_quadratic(cfg, monkeypatch):
    count = 500_000
    monkeypatch.setattr(base, 'MAX_PAIRS', 20 * count)
    dets, _ = ops.batched_nms(np.tile(BOX, (count, 1)), np.full(count, 0.9), np.zeros(count), cfg)
    assert dets[0].tolist() == [*BOX, np.float32(0.9)]
    assert len(dets) == (count if cfg['type'] == 'matrix_nms' else 1)


@pytest.mark.parametrize('cfg', EVERY_TYPE[1:])
def test_one_huge_box_does_not_defeat_the_index(cfg, monkeypatch):
    boxes, scores, labels = clustered_boxes(100_000, 0)
    monkeypatch.setattr(base, 'MAX_PAIRS', 60 * len(boxes))
    _, expected = ops.batched_nms(boxes[1:], scores[1:], labels[1:], cfg)
    boxes[0] = 0, 0, 1e9, 1e9
    _, keep = ops.batched_nms(boxes, scores, labels, cfg)
    assert sorted(keep) == [0, *sorted(expected + 1)]


def test_input_past_the_limits_is_refused(monkeypatch):
    monkeypatch.setattr(base, 'MAX_PAIRS', 10)
    for cfg in EVERY_TYPE[1:]:
        with pytest.raises(InputError, match='pairs of overlapping boxes'):
            ops.batched_nms(*tensors(), cfg)
    monkeypatch.setattr(instances, 'MAX_CANDIDATES', 399)
    with pytest.raises(InputError, match='past the limit'):
        ops.batched_nms(*tensors(), None)
    with pytest.raises(InputError, match='past the limit'):
        ops.weighted_boxes_fusion(*([field] for field in tensors()))


@pytest.mark.filterwarnings('ignore')
@pytest.mark.parametrize('conf_type', CONF_TYPES)
@pytest.mark.parametrize('weights', [None, [2, 1, 0.5]])
@pytest.mark.parametrize('overflow', [False, True])
def test_wbf_equals_ensemble_boxes(conf_type, weights, overflow):
    boxes, scores, labels = clustered_boxes(300, 1, classes=4)
    boxes = (boxes - 110) / (boxes.max() - 130)  # some reach past 0..1
    boxes[:9], boxes[9:12, 2] = boxes[:9, [2, 3, 0, 1]], boxes[9:12, 0]
    lists = [np.array_split(field, 3) for field in (boxes, scores, labels * 7)]
    options = (weights, 0.6, 0.1, conf_type, overflow)
    ours = ops.weighted_boxes_fusion(*lists, *options)
    theirs = ensemble_boxes.weighted_boxes_fusion(*lists, *options)
    if not overflow:
        theirs[1][theirs[1] > 1] = 1
    order, their_order = (
        np.argsort(result[0][:, 2] + result[0][:, 1]) for result in (ours, theirs)
    )
    for a, b in zip(ours, theirs):
        np.testing.assert_allclose(a[order], b[their_order], atol=1e-6)
    assert (np.diff(ours[1]) <= 0).all()


@pytest.mark.parametrize('convert', [list, np.array, torch.tensor])
def test_wbf_takes_pixels_in_any_container_and_models_that_found_nothing(convert):
    lists = ([convert(values), convert([])] for values in ([BOX], [0.5], [3]))
    result = ops.weighted_boxes_fusion(*lists)
    assert [part.tolist() for part in result] == [[BOX], [0.25], [3]]
    assert [part.shape for part in ops.weighted_boxes_fusion([], [], [])] == [(0, 4), (0,), (0,)]


@pytest.mark.parametrize('overflow, score', [(False, 1), (True, 1.35)])
def test_wbf_stays_within_one(overflow, score):
    lists = [[BOX, BOX], []], [[0.9, 0.9], []], [[0, 0], []]
    result = ops.weighted_boxes_fusion(*lists, weights=[3, 1], allows_overflow=overflow)
    assert result[1] == pytest.approx([score])


@pytest.mark.parametrize('stray', [1.49, 1.5, 2, 640, 1e300])
def test_one_outlier_does_not_make_wbf_assume_pixels(stray):
    boxes = [[[0.8, 0.8, 1.4, 1.4], [0.1, 0.1, stray, 0.3]], [[0.8, 0.8, 1, 1]]]
    fused, scores, _ = ops.weighted_boxes_fusion(boxes, [[0.9, 0.2], [0.8]], [[0, 1], [0]])
    assert scores == pytest.approx([0.85, 0.1])
    assert fused.tolist() == [[0.8, 0.8, 1, 1], [0.1, 0.1, 1, 0.3]]


def test_wbf_takes_pixels_among_padding_and_refuses_mixed_units():
    boxes = [[0, 0, 0, 0]] * 5 + [[-1, -1, -1, -1]] * 5 + [[0, 1, 30, 40]]
    assert ops.weighted_boxes_fusion([boxes], [[0.5] * 11], [[0] * 11])[0].tolist() == boxes[-1:]
    with pytest.raises(InputError, match='model 1 are normalised.*model 0 are in pixels'):
        ops.weighted_boxes_fusion([[BOX], [[0.1, 0.1, 0.5, 0.5]]], [[0.5]] * 2, [[0]] * 2)


def test_wbf_terminates_on_boxes_past_the_range_of_float32():
    boxes = np.tile([-1e300, -1e300, 1e300, 1e300], (200, 1))
    assert len(ops.weighted_boxes_fusion([boxes], [np.ones(200)], [np.zeros(200)])[1]) == 200


def test_wbf_drops_what_is_not_finite():
    result = ops.weighted_boxes_fusion([[BOX, [np.nan] * 4, BOX]], [[0.5, 0.9, np.nan]], [[0] * 3])
    assert [part.tolist() for part in result] == [[BOX], [0.5], [0]]


@pytest.mark.parametrize(
    'keys', [dict(conf_type='mean'), dict(weights=[1, 2]), dict(weights=[0]), dict(iou_thr=55)]
)
def test_wbf_refuses(keys):
    with pytest.raises(ValueError, match=next(iter(keys))):
        ops.weighted_boxes_fusion([[BOX]], [[0.5]], [[0]], **keys)


def test_wbf_names_the_model_whose_lists_do_not_fit():
    with pytest.raises(InputError, match='model 1 must have the shapes'):
        ops.weighted_boxes_fusion([[BOX], [BOX]], [[0.5], [0.5, 0.4]], [[0], [0]])


def test_the_functions_need_no_mm_package_and_no_torch():
    script = f"""
import sys
sys.modules.update(dict.fromkeys(['mmdet', 'mmcv', 'mmengine', 'torch']))
import mmdet_postproc.cli.ensemble
from mmdet_postproc import ops
print(ops.batched_nms([{BOX}] * 2, [0.5, 0.9], [0, 0], {NMS})[1])
print(ops.weighted_boxes_fusion([[{BOX}]], [[0.5]], [[0]])[1])
from mmdet_postproc import PostProcMixin
"""
    done = subprocess.run([sys.executable, '-c', script], capture_output=True, text=True)
    assert done.stdout.split() == ['[1]', '[0.5]']
    assert 'PostProcMixin needs mmdet' in done.stderr
