"""The path for devices other than the CPU: on a stand-in that counts, and on CUDA."""

import pytest
import torch
from bench import row_heads, scenes, zoo
from bench.heads import mapped
from toy import METAS, assert_identical, assert_same, results, scene

from mmdet_postproc import ops

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason='needs a CUDA device')
OPTIONS = [
    {},
    dict(nms_pre=20, postproc=dict(topk_on='fused', threshold_on='fused', max_per_class=2)),
    dict(nms_pre=-1, score_thr=0.05, nms=dict(type='soft_nms'), postproc=dict(multi_label=False)),
]
# Each of these makes the host wait for a real device.
WAITS = {'cpu', 'item', 'nonzero', 'masked_select', 'unique', '__bool__', '__int__', '__float__'}
WAITS |= {'tolist', '__index__', 'new_tensor'}
waits = []


class Remote(torch.Tensor):
    """A CPU tensor that claims another device, and notes each wait with the bytes that it moves."""

    device = torch.device('cpu', 1)

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        name = func.__name__
        assert name not in ('numpy', 'data_ptr', '__array__'), 'device memory was read directly'
        result = super().__torch_function__(func, types, args, kwargs)
        indices = args[1] if name in ('__getitem__', '__setitem__') else ()
        indices = indices if isinstance(indices, tuple) else (indices,)
        by_mask = any(isinstance(i, torch.Tensor) and i.dtype == torch.bool for i in indices)
        to_host = name == 'cpu' or (name == 'to' and 'cpu' in map(str, args[1:]))
        if name in WAITS or by_mask or to_host:
            waits.append(result.numel() * result.element_size() if to_host else 0)
        return result.as_subclass(torch.Tensor) if to_host else result


def remote(outputs):
    waits.clear()
    return mapped(lambda tensor: tensor.as_subclass(Remote), outputs)


@pytest.mark.parametrize('name', zoo.HEADS)
@pytest.mark.parametrize('test_cfg', OPTIONS)
def test_the_device_path_equals_the_host_path(name, test_cfg):
    head = zoo.build_twin(name, test_cfg)
    outputs = scene(head)
    assert_identical(results(head, remote(outputs)), results(head, outputs))


@pytest.mark.parametrize('name', [name for name in zoo.HEADS if 'RTMDetIns' not in name])
@pytest.mark.parametrize('batch', [1, 5])
def test_a_batch_waits_twice(name, batch):
    postproc = {} if zoo.MMDET2 else dict(extra_fields=['class_scores', 'levels'])
    head = zoo.build_twin(name, dict(postproc=postproc))
    outputs = remote(scenes.head_outputs(head, (64, 64), 5, 0, batch))
    zoo.predict(head, outputs, METAS[:1] * batch, rescale=True)
    assert len(waits) == 2


@pytest.mark.parametrize('name', ['FCOSHead', 'RetinaHead', 'YOLOXHead'])
def test_only_survivors_are_copied_when_everything_passes(name):
    head = zoo.build_twin(name, dict(score_thr=0))
    outputs = scenes.head_outputs(head, (640, 640), 5, 0)
    zoo.predict(head, remote(outputs), METAS[:1])
    assert 0 < sum(waits) < sum(4 * level.numel() for level in outputs[0]) / 7


def row_jobs(name, batch):
    """A function from outputs to the detections, and generated outputs."""
    metas = METAS[:1] * batch
    if name == 'RPNHead':
        head = row_heads.build_rpn(True)
        outputs = scenes.head_outputs(head, (64, 64), 5, 0, batch)
        return lambda o: list(map(row_heads.unpack_proposals, zoo.predict(head, o, metas))), outputs
    if name in row_heads.QUERY_HEADS:
        head = row_heads.build_query(name, True)
        outputs = row_heads.query_outputs(head, 450, 0, batch)
        return lambda o: list(map(zoo.unpack, row_heads.predict_query(head, o, metas))), outputs
    head = row_heads.build_roi(name, True)
    outputs = row_heads.box_outputs(head, [50 + 9 * image for image in range(batch)], 5, 0)
    return lambda o: list(map(zoo.unpack, row_heads.predict_boxes(head, o, metas))), outputs


ROW_HEADS = ['RPNHead', *row_heads.QUERY_HEADS, 'StandardRoIHead', 'StandardRoIHead, SABL']
ROW_HEADS += ['StandardRoIHead, Seesaw', 'CascadeRoIHead', 'GridRoIHead', 'SparseRoIHead']


@pytest.mark.parametrize('name', ROW_HEADS)
@pytest.mark.parametrize('batch', [1, 3])
def test_rois_proposals_and_queries_on_the_device_path(name, batch):
    predict, outputs = row_jobs(name, batch)
    expected = predict(outputs)
    assert_same(predict(remote(outputs)), expected)
    # mmdet 2 asks a box head for one image at a time.
    assert len(waits) == 2 * (batch if zoo.MMDET2 and 'RoI' in name else 1)


@needs_cuda
@pytest.mark.parametrize('name', ROW_HEADS)
def test_rois_proposals_and_queries_on_cuda(name):
    predict, outputs = row_jobs(name, 3)
    assert_same(predict(mapped(torch.Tensor.cuda, outputs)), predict(outputs))


@needs_cuda
@pytest.mark.parametrize('name', zoo.HEADS)
@pytest.mark.parametrize('test_cfg', OPTIONS)
@pytest.mark.parametrize('dtype', [torch.float32, torch.float16])
def test_cuda_equals_the_cpu(name, test_cfg, dtype):
    head = zoo.build_twin(name, test_cfg)
    outputs = mapped(lambda tensor: tensor.to(dtype), scene(head))
    expected = results(head, outputs)
    on_cuda = zoo.predict(head.cuda(), mapped(torch.Tensor.cuda, outputs), METAS)
    assert (on_cuda[0][0] if zoo.MMDET2 else on_cuda[0].scores).is_cuda
    assert_same(list(map(zoo.unpack, on_cuda)), expected)


@needs_cuda
def test_batched_nms_on_cuda():
    tensors = list(map(torch.from_numpy, scenes.clustered_boxes(500, 0, 3)))
    cfg = dict(type='soft_nms')
    on_cuda = ops.batched_nms(*(tensor.cuda() for tensor in tensors), cfg)
    for ours, expected in zip(on_cuda, ops.batched_nms(*tensors, cfg)):
        assert ours.is_cuda
        assert torch.equal(ours.cpu(), expected)
