"""The path for devices other than the CPU: on a stand-in that counts, and on CUDA."""

import io
import logging

import pytest
import torch
from bench import row_heads, scenes, zoo
from bench.devices import job, unpacked
from bench.heads import mapped
from bench.stand_in import DEVICE, OnDevice, counting
from toy import METAS, assert_identical, assert_same, fcos, only_mmdet3, results, scene

from mmdet_postproc import ops
from mmdet_postproc.core.select import device, fallback
from mmdet_postproc.heads.dense import families

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason='needs a CUDA device')
OPTIONS = [
    {},
    dict(nms_pre=20, postproc=dict(topk_on='fused', threshold_on='fused', max_per_class=2)),
    dict(nms_pre=-1, score_thr=0.05, nms=dict(type='soft_nms'), postproc=dict(multi_label=False)),
]
SMALL, LARGE = (96, 128), (416, 512)
ROW_HEADS = ['RPNHead', *row_heads.QUERY_HEADS, 'StandardRoIHead', 'StandardRoIHead, SABL']
ROW_HEADS += ['StandardRoIHead, Seesaw', 'CascadeRoIHead', 'GridRoIHead', 'SparseRoIHead']
ROW_HEADS += ['SparseRoIHead, masks']
EXTRA = {} if zoo.MMDET2 else dict(postproc=dict(extra_fields=['class_scores', 'prior_inds']))


@pytest.fixture(autouse=True)
def fallbacks():
    """Device types with an unsupported operation. Only the fallback's test may add one."""
    fallback._warned.clear()
    yield fallback._warned
    assert not fallback._warned


@pytest.fixture
def _without_masks(monkeypatch):
    """Off the CPU, mmdet's own code draws RTMDet-Ins's masks. It takes no device but CUDA."""
    monkeypatch.setattr(families, 'with_masks', lambda head, kept, *rest: kept)


def small_job(name, batch, **test_cfg):
    rows = [50 + 9 * image for image in range(batch)] if 'RoI' in name else 450
    return job(name, True, SMALL, batch, rows=rows, **test_cfg)


def tensors_of(result):
    parts = [result] if torch.is_tensor(result) else result if zoo.MMDET2 else result.values()
    return [getattr(part, 'tensor', part) for part in parts]


def counted(own, quirk=None, tolerance=0.0):
    """The counts on the stand-in, where every field must come out as on the CPU."""
    expected = own.predict(own.outputs)
    found, counts = own.on_stand_in(quirk)
    assert sum(len(result.scores) for result in unpacked(expected)) > 0
    assert len(found) == len(expected)
    for ours, theirs in zip(map(tensors_of, found), map(tensors_of, expected)):
        assert [tensor.device for tensor in ours] == [DEVICE] * len(theirs)
        for a, b in zip(ours, theirs):
            torch.testing.assert_close(a.held, b, rtol=tolerance, atol=0)
        assert_saves_at_its_own_size([tensor.held for tensor in ours])
    return counts


def assert_saves_at_its_own_size(tensors):
    def saved_bytes(values):
        torch.save(values, file := io.BytesIO())
        return file.tell()

    assert saved_bytes(tensors) == saved_bytes([tensor.clone() for tensor in tensors])


def assert_within(counts, launches, waits=2, calls=1):
    """Of the two copies to the host, the first is only a count for each level and image."""
    assert len(counts.launches) <= launches * calls, counts.launches
    assert counts.waits <= waits * calls
    assert counts.downloads[0] < 1000
    assert len(counts.uploads) == calls


def test_the_counter_counts():
    maps, rows = OnDevice(torch.ones(4, 8)), torch.tensor([0, 1])
    with counting() as views:
        maps.t()[1:].unsqueeze(0), maps.view(torch.int32), maps.float(), maps.split(2)
    assert (views.launches, views.bytes_read, views.bytes_made) == ([], 0, 0)
    with counting() as work:
        maps.t().reshape(-1), maps[rows.to(DEVICE)], torch.arange(3, device=DEVICE).neg_()
    assert (len(work.launches), work.uploads, work.waits) == (5, [16], 0)
    assert work.bytes_read == 128 + 16 + (64 + 16) + 24
    with counting() as waits:
        maps.nonzero(), maps[maps > 0], float(maps[0, 0]), maps[0].tolist(), maps.cpu()
    assert (waits.waits, waits.downloads) == (5, [32, 128])
    with counting() as joins:
        torch.cat([maps] * 3), torch.cat([maps.t()] * 3)
    assert len(joins.launches) == 1 + 3
    with counting(), pytest.raises(AssertionError, match='mixes'):
        maps + torch.ones(8)


@pytest.mark.parametrize('name', zoo.HEADS)
@pytest.mark.parametrize('test_cfg', OPTIONS[1:])
@pytest.mark.usefixtures('_without_masks')
def test_the_device_path_equals_the_host_path(name, test_cfg):
    own = small_job(name, 2, **test_cfg)
    assert_identical(unpacked(own.on_stand_in()[0]), unpacked(own.predict(own.outputs)))


@pytest.mark.parametrize('name', [*zoo.HEADS, *ROW_HEADS])
@pytest.mark.parametrize('has_extra', [False, True][: 2 - zoo.MMDET2])
@pytest.mark.usefixtures('_without_masks')
def test_a_batch_takes_few_launches_and_one_copy_each_way(name, has_extra):
    own = small_job(name, 3, **(EXTRA if has_extra else {}))
    calls = 3 if zoo.MMDET2 and 'RoI' in name else 1  # it calls the box head once per image
    # On the CPU, the last values of a tensor get another sigmoid than the rest.
    counts = counted(own, tolerance=1e-6 * ('RoI' in name or has_extra))
    if 'Seesaw' in name:  # mmdet's activation indexes with two lists
        assert counts.uploads.count(8) == 2 * calls
        counts.uploads = [size for size in counts.uploads if size != 8]
    assert_within(counts, 60 if has_extra else 50, calls=calls)


@pytest.mark.parametrize('name', ['FCOSHead', 'RetinaHead'])
@pytest.mark.parametrize('layout', [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize('dtype', [torch.float32, torch.float16, torch.bfloat16])
def test_the_logits_are_read_about_once(name, layout, dtype):
    own = job(name, True, LARGE, 2, objects=2)
    outputs = mapped(lambda maps: maps.to(dtype, memory_format=layout), own.outputs)
    own = own._replace(outputs=outputs, logits=outputs[0])
    counts = counted(own)
    assert_within(counts, 50)
    assert 1 < own.reads(counts) < 1.5


def test_more_levels_and_images_take_no_more_launches():
    def launches(levels, batch):
        head = fcos(score_thr=0.9)
        head.prior_generator.strides = [(8, 8)] * levels
        torch.manual_seed(0)
        sides = [24, 16, *[8] * (levels - 2)]
        outputs = [[OnDevice(torch.randn(batch, c, n, n)) for n in sides] for c in (3, 4, 1)]
        with counting() as counts:
            zoo.predict(head, outputs, METAS[:1] * batch)
        return len(counts.launches)

    assert launches(4, 2) == launches(40, 2) == launches(5, 16) <= 50


HEAVY = {
    'every logit passes': dict(score_thr=0),
    'ranked by the fused score': dict(
        score_thr=0.001, postproc=dict(fusion='sqrt', threshold_on='fused', topk_on='fused')
    ),
}


@pytest.mark.parametrize('case', HEAVY)
@pytest.mark.parametrize('is_flat', [False, True])
def test_memory_and_copies_follow_nms_pre_when_everything_passes(case, is_flat):
    own = job('FCOSHead', True, (800, 1216), 1, nms_pre=20, **HEAVY[case])
    if is_flat:
        own = own._replace(outputs=mapped(torch.ones_like, own.outputs))
    counts, logits = counted(own), 4 * sum(level.numel() for level in own.logits)
    assert_within(counts, 100)
    assert counts.bytes_made < logits
    assert sum(counts.downloads) < logits / 100


@pytest.mark.parametrize('name', ['RetinaHead', 'RPNHead', 'PAAHead', 'StandardRoIHead, LVIS'])
def test_crowded_scenes_take_at_most_100_launches(name):
    own = job(name, True, LARGE, 2, rows=300, score_thr=0.0001, **EXTRA)
    calls = 2 if zoo.MMDET2 and 'RoI' in name else 1
    assert_within(counted(own, tolerance=1e-6), 100, waits=3, calls=calls)


def test_a_second_try_does_not_read_the_logits_again():
    """The best few give too few detections, as they all overlap."""
    cfg = dict(score_thr=0, nms_pre=4001, max_per_img=100, min_bbox_size=-1)
    own = job('RetinaHead', True, LARGE, 2, nms=dict(type='nms', iou_threshold=0), **cfg, **EXTRA)
    for level in own.logits:
        level.view(2, 9, 80, -1)[:, :, 1:] -= 20
    own = own._replace(outputs=mapped(torch.Tensor.half, own.outputs))
    counts = counted(own)
    assert_within(counts, 100, waits=3)
    assert counts.waits == 3
    assert counts.launches.count('cumsum') == 1


@only_mmdet3
@pytest.mark.parametrize('name', ['FCOSHead', 'CondInstBboxHead', 'DETRHead'])
def test_results_on_the_cpu_share_no_memory_either(name):
    own = small_job(name, 3, **EXTRA)
    for result in own.predict(own.outputs):
        assert_saves_at_its_own_size(tensors_of(result))


def test_a_batch_too_large_to_sort_is_halved(monkeypatch):
    monkeypatch.setattr(device, '_MAX_PAIRS', 1000)
    assert counted(small_job('StandardRoIHead', 3)).waits > 4


def test_a_scene_without_candidates_gives_empty_fields():
    own = small_job('FCOSHead' if zoo.MMDET2 else 'CondInstBboxHead', 2, score_thr=1, **EXTRA)
    shapes = [[t.shape for t in tensors_of(result)] for result in own.predict(own.outputs)]
    found, counts = own.on_stand_in()
    assert [[t.shape for t in tensors_of(result)] for result in found] == shapes
    assert counts.waits == 1


def test_device_specific_rounding_of_scores_changes_nothing():
    def rounds_down(name, given, made):
        if name == 'sigmoid':
            made[0].view(torch.int32).sub_(given[0].view(torch.int32) % 3)

    own = job('FCOSHead', True, LARGE, 2, nms_pre=30, max_per_img=1000, nms=None, score_thr=0.5)
    torch.manual_seed(0)
    for level in own.logits:
        level.fill_(-9)
    own.logits[0][:, 0].uniform_(0.1, 0.9)[:, :6, :10].normal_(1, 1e-6)  # around the cut
    own.logits[2][:, 1, :4, :10].normal_(0, 1e-7)  # around the threshold
    assert 'sigmoid' in counted(own, rounds_down).launches


def lacks_64_bits(name, given, made):
    reduces = name in ('amax', 'amin', 'max', 'sum', 'cumsum', 'topk', 'sort')
    if any(t.dtype == torch.float64 or (reduces and t.dtype == torch.int64) for t in given):
        raise TypeError(f'{name} takes no 64-bit type')


def lacks_bit_casts(name, given, made):
    if name == 'view' and given[0].dtype != made[0].dtype:
        raise RuntimeError('no view as another type')


def lacks_searching(name, given, made):
    if name in ('searchsorted', 'cumsum', 'sort'):
        raise NotImplementedError(name)


@pytest.mark.parametrize('name', ['RetinaHead', 'SSDHead', 'StandardRoIHead', 'DETRHead'])
@pytest.mark.parametrize('quirk', [lacks_64_bits, lacks_bit_casts, lacks_searching])
def test_a_device_that_lacks_operations_gives_the_same(name, quirk, fallbacks, caplog):
    with caplog.at_level(logging.WARNING, 'mmdet_postproc'):
        counted(job(name, True, (192, 256), 2, rows=100, score_thr=0, **EXTRA), quirk, 1e-6)
    # Only the sorting of too many priors is in 64 bits.
    refuses = quirk is not lacks_64_bits or name in ('RetinaHead', 'SSDHead')
    assert caplog.text.count('refused an operation') == len(fallbacks) == refuses
    fallbacks.clear()


def test_a_fault_on_cuda_is_not_hidden():
    def fails():
        raise RuntimeError('out of memory')

    with pytest.raises(RuntimeError, match='out of memory'):
        fallback.or_on_host(torch.device('cuda'), fails, list)


@only_mmdet3
def test_rois_that_were_split_from_one_tensor_are_not_copied_or_confused():
    own = job('StandardRoIHead', True, SMALL, 3, rows=40)
    assert counted(own).launches.count('cat') == 1
    swapped = [list(torch.cat(part).chunk(3))[::-1] for part in own.outputs]
    with counting():
        found = own.predict([list(OnDevice(torch.cat(p)).chunk(3))[::-1] for p in own.outputs])
    assert_identical(unpacked(found), unpacked(own.predict(swapped)))


@needs_cuda
@pytest.mark.parametrize('name', [*zoo.HEADS, *ROW_HEADS])
@pytest.mark.parametrize('size', [SMALL, LARGE])
def test_every_field_on_cuda(name, size):
    test_cfg = dict(EXTRA, score_thr=0.001) if size == LARGE else EXTRA
    own = job(name, True, size, 3, rows=[50, 300, 200] if 'RoI' in name else 450, **test_cfg)
    expected, state = own.predict(own.outputs), getattr(own.head, 'cache_dict', None)
    own.head.cuda()
    if state:  # DDQ's
        state['distinct_query_mask'] = mapped(torch.Tensor.cuda, state['distinct_query_mask'])
    with torch.autocast('cuda'):
        found = own.predict(mapped(torch.Tensor.cuda, own.outputs))
    assert_same(unpacked(found), unpacked(expected), len(unpacked(expected)[0].scores))
    for ours, theirs in zip(map(tensors_of, found), map(tensors_of, expected)):
        assert [(t.shape, t.dtype, t.is_cuda) for t in ours] == [
            (t.shape, t.dtype, True) for t in theirs
        ]
        assert_saves_at_its_own_size(ours)


@needs_cuda
@pytest.mark.parametrize('name', zoo.HEADS)
@pytest.mark.parametrize('test_cfg', OPTIONS)
@pytest.mark.parametrize('dtype', [torch.float32, torch.float16])
@pytest.mark.parametrize('layout', [torch.contiguous_format, torch.channels_last])
def test_cuda_equals_the_cpu(name, test_cfg, dtype, layout):
    head = zoo.build_twin(name, test_cfg)
    outputs = mapped(lambda tensor: tensor.to(dtype, memory_format=layout), scene(head))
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
