"""``postproc.keep_classes`` and ``postproc.merge_classes``."""

import copy
import functools

import numpy as np
import pytest
import torch
from bench import row_heads, zoo
from bench.devices import job, unpacked
from bench.options import view_merger
from toy import METAS, A, B, C, assert_same, detect, fcos, maps, only_mmdet3, results, scene

from mmdet_postproc import InputError, OptionError

NAMES = ['person', 'car', 'truck', 'dog']
FILTER = dict(keep_classes=[0, 1, 5], merge_classes={1: [2, 7]})
#: The label under which FILTER reports each class that it keeps.
REPORTED = {0: 0, 1: 1, 2: 1, 5: 5, 7: 1}
EVERY_CANDIDATE = dict(nms=None, nms_pre=-1, max_per_img=-1, score_thr=0.01)


def table(result):
    return [
        (tuple(box), label, round(score, 4))
        for box, score, label in zip(*map(np.ndarray.tolist, result))
    ]


def detected(rows, nms_pre=-1, **postproc):
    head = fcos(classes=4, nms_pre=nms_pre, postproc=dict(postproc, class_names=NAMES))
    return table(detect(rows, head))


def test_dropped_classes_take_no_slots_and_labels_keep_their_numbers():
    rows = [(A, 3, 0.9, 1), (B, 0, 0.8, 1), (C, 2, 0.3, 1)]
    assert detected(rows, nms_pre=1) == [(A, 3, 0.9)]
    assert detected(rows, nms_pre=1, keep_classes=['car', 'truck']) == [(C, 2, 0.3)]
    assert detected(rows, keep_classes='person') == [(B, 0, 0.8)]


def test_members_are_reported_as_their_target_and_suppress_each_other():
    rows = [(A, 2, 0.9, 1), (A, 1, 0.8, 1), (B, 1, 0.7, 1), (C, 3, 0.6, 1)]
    merge = dict(merge_classes={'car': ['truck']})
    assert detected(rows, **merge) == [(A, 1, 0.9), (B, 1, 0.7), (C, 3, 0.6)]
    for keep in (['car'], ['car', 'truck']):
        assert detected(rows, **merge, keep_classes=keep) == [(A, 1, 0.9), (B, 1, 0.7)]


@pytest.mark.parametrize('name', ['FCOSHead', 'RetinaHead', 'GFLHead', 'YOLOXHead'])
def test_it_equals_stock_mmdet_on_edited_logits(name):
    stock = zoo.build(name, num_classes=8)
    twin = zoo.build_twin(name, dict(postproc=FILTER), num_classes=8)
    outputs = scene(stock, objects=40)
    edited = copy.deepcopy(outputs)
    for level in edited[0]:
        logits = level.unflatten(1, (-1, 8))
        logits[:, :, 1] = logits[:, :, [1, 2, 7]].amax(2)
        logits[:, :, [2, 3, 4, 6, 7]] = -100
    assert_same(results(twin, outputs), results(stock, edited), stock.test_cfg.get('max_per_img'))


def filtered(result):
    """The best score of each box under each reported label, from candidates of all classes."""
    best = {}
    for box, score, label in zip(*map(np.ndarray.tolist, result)):
        if label in REPORTED:
            key = *box, REPORTED[label]
            best[key] = max(score, best.get(key, 0))
    return best


def assert_filtered(ours, unfiltered):
    assert any(label in (2, 7) for result in unfiltered for label in result.labels)
    for result, every in zip(ours, unfiltered):
        assert set(result.labels) <= {0, 1, 5}
        assert filtered(result) == pytest.approx(filtered(every), rel=1e-5)


@pytest.mark.parametrize('name', ['SSDHead', 'YOLOV3Head', 'PAAHead', 'SABLRetinaHead'])
def test_softmax_and_other_dense_heads(name):
    def candidates(**postproc):
        cfg = dict(EVERY_CANDIDATE, postproc=dict(postproc, voting='none'))
        head = zoo.build_twin(name, cfg, num_classes=8)
        return results(head, scene(head, objects=40))

    assert_filtered(candidates(**FILTER), candidates())


@pytest.mark.parametrize('name', row_heads.QUERY_HEADS)
def test_query_heads(name):
    def candidates(**postproc):
        postproc = dict(postproc, multi_label=True)
        head = row_heads.build_query(name, True, **EVERY_CANDIDATE, postproc=postproc)
        outputs = row_heads.query_outputs(head, 450, 0, len(METAS))
        return list(map(zoo.unpack, row_heads.predict_query(head, outputs, METAS)))

    assert_filtered(candidates(**FILTER), candidates())


@functools.lru_cache(maxsize=None)
def faster_rcnn():
    return row_heads.build_roi('StandardRoIHead', True)


def test_an_roi_takes_the_box_of_its_best_member():
    def predicted(**postproc):
        head = copy.copy(faster_rcnn())
        head.test_cfg = zoo.ConfigDict(head.test_cfg, score_thr=0.01, postproc=postproc)
        rois = torch.tensor([[0.0, 10, 10, 30, 30], [0, 60, 10, 80, 30]])
        scores, deltas = torch.zeros(2, 81), torch.zeros(2, 80, 4)
        scores[:, [1, 2, 3, 80]] = torch.tensor([[0.2, 0.5, 0.1, 0.2], [0.4, 0.1, 0.3, 0.2]])
        deltas[:, 2, 0] = 1  # class 2 moves its box by a tenth of the width
        outputs = [rois], [scores.log()], [deltas.flatten(1)]
        (result,) = row_heads.predict_boxes(head, outputs, [zoo.meta(100, 100, (1, 1))])
        return table(zoo.unpack(result))

    assert predicted(keep_classes=[1], merge_classes={1: [2]}) == [
        ((12, 10, 32, 30), 1, 0.5),
        ((60, 10, 80, 30), 1, 0.4),
    ]
    assert predicted(keep_classes=[3]) == [((60, 10, 80, 30), 3, 0.3), ((10, 10, 30, 30), 3, 0.1)]


@pytest.mark.one_stack
@pytest.mark.parametrize('name', row_heads.ROI_HEADS)
def test_every_roi_head_with_its_masks(name):
    head = row_heads.build_roi(name, True, max_per_img=4, score_thr=0, postproc=FILTER)
    for each in map(row_heads.unpack_roi, row_heads.predict_roi(head, METAS, (6, 6))):
        assert len(each.found.labels) == 4
        assert set(each.found.labels) <= {0, 1, 5}
        assert each.masks is None or len(each.masks) == 4


@pytest.mark.parametrize('name', ['RetinaHead', 'SSDHead', 'StandardRoIHead', 'DETRHead'])
def test_the_device_path_equals_the_host_path(name):
    postproc = dict(keep_classes=list(range(40)), merge_classes={1: list(range(40, 80))})
    own = job(name, True, (96, 128), 2, rows=[50, 59] if 'RoI' in name else 450, postproc=postproc)
    assert_same(unpacked(own.on_stand_in()[0]), unpacked(own.predict(own.outputs)))


@pytest.mark.parametrize('tta_cfg', [None, dict(nms=dict(type='nms', iou_threshold=0.5))])
def test_views_that_disagree_on_the_member_merge_into_one_box(tta_cfg):
    head = fcos(classes=4, postproc=dict(keep_classes=[1], merge_classes={1: [2]}))
    views = [maps(head, [(A, label, 0.8, 1), (B, 0, 0.9, 1)]) for label in (1, 2)]
    metas = [dict(zoo.meta(100, 100, (1, 1)), flip=False, flip_direction=None)] * 2
    merged = view_merger(head, 'PostProcTTAModel', tta_cfg)(views, metas)
    assert table(zoo.unpack(merged)) == [(A, 1, 0.8)]


@only_mmdet3
def test_class_scores_still_has_every_class():
    postproc = dict(keep_classes=[1], merge_classes={1: [2]}, extra_fields=['class_scores'])
    head = fcos(postproc=postproc)
    (result,) = zoo.predict(head, maps(head, [(A, 2, 0.8, 1)]), [zoo.meta(100, 100)])
    assert result.labels.tolist() == [1]
    assert result.class_scores.tolist() == [pytest.approx([0, 0, 0.8], abs=1e-6)]


@only_mmdet3
def test_a_class_that_the_prompt_lacks_is_refused():
    head = row_heads.build_query('GroundingDINOHead', True, postproc=dict(keep_classes=[90]))
    with pytest.raises(InputError, match='class 90, but the classes run from 0 to 79'):
        row_heads.predict_query(head, row_heads.query_outputs(head, 450, 0), METAS[:1])


@pytest.mark.parametrize(
    'postproc, message',
    [
        (dict(keep_classes=[]), 'at least one class'),
        (dict(keep_classes=['persn']), "did you mean 'person'"),
        (dict(keep_classes=[4]), 'from 0 to 3'),
        (dict(merge_classes=['car', 'truck']), 'give a dict'),
        (dict(merge_classes={'car': ['truck'], 'dog': ['truck']}), 'class 2 is in two merges'),
        (dict(merge_classes={'car': ['truck'], 'dog': ['car']}), 'class 1 is in two merges'),
        (dict(merge_classes={'car': 'truck'}, keep_classes=['truck']), '2 is merged into class 1'),
    ],
)
def test_a_wrong_setting_fails_at_build(postproc, message):
    with pytest.raises(OptionError, match=message):
        fcos(classes=4, postproc=dict(postproc, class_names=NAMES))
