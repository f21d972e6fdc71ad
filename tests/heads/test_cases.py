"""Small inputs that stock mmdet gets wrong, and each option on boxes to check by hand."""

import logging

import numpy as np
import pytest
from bench import zoo
from toy import A, B, C, detect, fcos, maps, only_mmdet3, scores

from mmdet_postproc.core.instances import log_non_finite_once

NAN = float('nan')
DISJOINT = [(A, 0, 0.9, 1), (B, 0, 0.8, 1), (C, 0, 0.7, 1)]
NEAR = [(A, 0, 0.9, 1), ((0, 0, 10, 9), 0, 0.8, 1)]  # IoU 0.9
THREE_CLASSES = [(A, 0, 0.9, 1), (A, 1, 0.8, 1), (A, 2, 0.7, 1)]
NAMES = ['cat', 'dog', 'car']
NESTED = [((0, 0, 40, 40), 0, 0.9, 1), (A, 0, 0.8, 1)]
SHIFTED = [(A, 0, 0.9, 1), ((3, 0, 13, 10), 0, 0.8, 1)]  # IoU 0.538, DIoU 0.505


def soft(**keys):
    return dict(nms=dict(type='soft_nms', **keys))


def hard(iou_threshold=0.5, **keys):
    return dict(nms=dict(type='nms', iou_threshold=iou_threshold, **keys))


def own(**keys):
    return dict(postproc=keys)


CASES = {
    'nms_pre -1': (DISJOINT, dict(nms_pre=-1), [0.9, 0.8, 0.7]),
    'nms_pre None': (DISJOINT, dict(nms_pre=None), [0.9, 0.8, 0.7]),
    'max_per_img -1': (DISJOINT, dict(max_per_img=-1), [0.9, 0.8, 0.7]),
    'max_per_img 0': (DISJOINT, dict(max_per_img=0), []),
    'NaN centerness': ([(A, 0, 0.9, 0.9), (A, 0, 0.95, NAN)], {}, [0.81]),
    'NaN takes no place': ([(A, 0, 0.9, 0.9), (A, 0, 0.95, NAN)], dict(nms_pre=1), [0.81]),
    'NaN box': ([(A, 0, 0.9, 1)] * 3 + [((NAN,) * 4, 0, 0.95, 1)], {}, [0.9]),
    'points under Gaussian': (
        [((5, 5, 5, 5), 0, 0.9, 1), ((50, 5, 50, 5), 0, 0.8, 1)],
        dict(soft(method='gaussian'), min_bbox_size=-1),
        [0.9, 0.8],
    ),
    'negative coordinates': ([((-50, -50, 2, 2), c, 0.9, 1) for c in (0, 1)], {}, [0.9, 0.9]),
    'high label': (
        [((1323, 0, 1333, 10), 1202, 0.9, 1), ((1319.68, 0, 1329.68, 10), 1202, 0.8, 1)],
        dict(classes=1203),
        [0.9],
    ),
    'soft max_num': (DISJOINT, soft(max_num=1), [0.9]),
    'soft floor': ([(A, 0, 0.2, 1), (B, 0, 0.1, 1)], soft(min_score=0.5), []),
    'wbf in one head': ([(A, 0, 0.9, 1)] + [(A, 0, 0.1, 1)] * 4, dict(nms=dict(type='wbf')), [0.9]),
    'threshold on cls': ([(A, 0, 0.6, 0.1)], dict(score_thr=0.5), [0.06]),
    'threshold on fused': ([(A, 0, 0.6, 0.1)], dict(own(threshold_on='fused'), score_thr=0.5), []),
    'sqrt lifts over the threshold': (
        [(A, 0, 0.4, 0.9)],
        dict(own(threshold_on='fused', fusion='sqrt'), score_thr=0.5),
        [0.6],
    ),
    'top-k on cls': ([(A, 0, 0.9, 0.1), (B, 0, 0.8, 0.9)], dict(nms_pre=1), [0.09]),
    'top-k on fused': (
        [(A, 0, 0.9, 0.1), (B, 0, 0.8, 0.9)],
        dict(own(topk_on='fused'), nms_pre=1),
        [0.72],
    ),
    'product': ([(A, 0, 0.8, 0.5)], {}, [0.4]),
    'sqrt': ([(A, 0, 0.8, 0.5)], own(fusion='sqrt'), [0.6325]),
    'power': ([(A, 0, 0.8, 0.25)], own(fusion='power', exponents=(2, 0.5)), [0.32]),
    'none': ([(A, 0, 0.8, 0.5)], own(fusion='none'), [0.8]),
    'linear': (NEAR, dict(soft(), score_thr=0.3), [0.9, 0.08]),
    'conf_thr after decay': (NEAR, dict(soft(), **own(conf_thr=0.3)), [0.9]),
    'Gaussian': (NEAR, soft(method='gaussian'), [0.9, 0.1583]),
    'naive': (NEAR, soft(method='naive'), [0.9]),
    'offset': (NEAR, soft(offset=1), [0.9, 0.0727]),
    'matrix': (NEAR, dict(nms=dict(type='matrix_nms')), [0.9, 0.1583]),
    'no suppression': (NEAR, dict(nms=None), [0.9, 0.8]),
    'score_threshold': (DISJOINT, hard(score_threshold=0.75), [0.9, 0.8]),
    'IoU of nested boxes': (NESTED, hard(), [0.9, 0.8]),
    'ios': (NESTED, hard(metric='ios'), [0.9]),
    'IoU of shifted boxes': (SHIFTED, hard(0.52), [0.9]),
    'diou': (SHIFTED, hard(0.52, metric='diou'), [0.9, 0.8]),
    'min_bbox_size': (NESTED, dict(min_bbox_size=10), [0.9]),
    'class_agnostic': (THREE_CLASSES, hard(class_agnostic=True), [0.9]),
    'class_groups': (
        THREE_CLASSES,
        own(class_groups=[['cat', 'dog']], class_names=NAMES),
        [0.9, 0.7],
    ),
    'iou_threshold by name': (
        NEAR + [(box, 1, score - 0.2, 1) for box, _, score, _ in NEAR],
        dict(hard(dict(default=0.5, dog=0.95)), **own(class_names=NAMES)),
        [0.9, 0.7, 0.6],
    ),
    'conf_thr list': (THREE_CLASSES, own(conf_thr=[0.95, 0.5, 0.75]), [0.8]),
    'conf_thr as --cfg-options gives it': (THREE_CLASSES, own(conf_thr={'1': 0.85}), [0.9, 0.7]),
    'the cap of a class comes first': (
        [*DISJOINT, (A, 1, 0.5, 1)],
        dict(own(max_per_class=1), max_per_img=2),
        [0.9, 0.5],
    ),
    # The pair agrees by 2 * 0.9 - 1, so its best has 1.54 / 5.54, and the lone box 0.95 / 4.95.
    'consensus puts agreement first': ([*NEAR, (B, 0, 0.95, 1)], own(consensus=1), [0.278, 0.1919]),
    'conf_thr tests the score after consensus': (
        [*NEAR, (B, 0, 0.95, 1)],
        own(consensus=0.5, conf_thr=0.5),
        [0.5002],
    ),
    'a full class still suppresses': (
        [(A, 0, 0.9, 1), (B, 0, 0.8, 1), (B, 1, 0.7, 1)],
        dict(hard(class_agnostic=True), **own(max_per_class=1)),
        [0.9],
    ),
}


@pytest.mark.parametrize('rows, test_cfg, expected', CASES.values(), ids=CASES)
def test_scores(rows, test_cfg, expected):
    assert scores(rows, **test_cfg) == expected


def test_absent_limits_are_no_limits():
    head = fcos()
    head.test_cfg = dict(nms=dict(type='nms', iou_threshold=0.5))
    assert scores(DISJOINT, head) == [0.9, 0.8, 0.7]


def test_equal_scores_keep_the_order_of_the_priors():
    rows = [(box, 2 - i, 0.5, 1) for i, box in enumerate((C, A, B))]
    assert detect(rows).boxes.tolist() == [list(C), list(A), list(B)]


def test_voting_and_wbf_move_the_box():
    mean = (10 * 0.9 + 9 * 0.8) / 1.7
    for cfg in (own(voting='score'), dict(nms=dict(type='wbf'))):
        np.testing.assert_allclose(detect(NEAR, **cfg).boxes, [[0, 0, 10, mean]], rtol=1e-6)
    assert detect(NEAR, **own(voting='score', voting_iou=0.95)).boxes.tolist() == [list(A)]


@pytest.mark.parametrize('multi_label, labels', [(True, [1, 2]), (False, [1])])
def test_multi_label(multi_label, labels):
    head = fcos(**own(multi_label=multi_label))
    outputs = maps(head, [(A, 1, 0.9, 1)])
    outputs[0][0][0, 2] = 1.0
    assert zoo.unpack(zoo.predict(head, outputs, [zoo.meta(9, 9)])[0]).labels.tolist() == labels


@pytest.mark.parametrize('row', [(A, 0, NAN, 1), (A, 0, 0.9, NAN), ((NAN,) * 4, 0, 0.9, 1)])
def test_non_finite_candidates_are_logged_once(row, caplog):
    log_non_finite_once.cache_clear()
    with caplog.at_level(logging.WARNING, 'mmdet_postproc'):
        assert scores([row]) == scores([row]) == []
    assert caplog.text.count('non-finite') == 1


def test_config_edits_and_a_passed_cfg_take_effect():
    head = fcos(**own(max_per_class=[3, 3, 3]))
    assert len(scores(DISJOINT, head)) == 3
    head.test_cfg.postproc.max_per_class[0] = 2
    assert len(scores(DISJOINT, head)) == 2
    outputs, metas = maps(head, DISJOINT), [zoo.meta(9, 9)]
    (result,) = zoo.predict(head, outputs, metas, cfg=dict(nms=None, max_per_img=1))
    assert len(zoo.unpack(result).scores) == 1
    with pytest.raises(ValueError, match='has no nms'):
        zoo.predict(head, outputs, metas, cfg=dict(max_per_img=1))
    with pytest.raises(ValueError, match=r"fusoin.*did you mean 'fusion'"):
        zoo.predict(head, outputs, metas, cfg=own(fusoin='sqrt'))


def test_outputs_that_do_not_fit_are_refused():
    head = fcos()
    cls, distances, factors = maps(head, DISJOINT)
    misfits = [
        ((cls, [distances[0][..., :2]], factors), 1),
        (([cls[0][:, :2]], distances, factors), 1),
        ((cls, distances, distances), 1),
        ((cls, distances, factors), 2),
    ]
    for outputs, images in misfits:
        with pytest.raises(ValueError, match='do not fit'):
            zoo.predict(head, outputs, [zoo.meta(9, 9)] * images)


@only_mmdet3
def test_results_behave_as_instance_data():
    head = fcos()
    (result,) = zoo.predict(head, maps(head, DISJOINT), [zoo.meta(9, 9)])
    assert sorted(result.keys()) == ['bboxes', 'labels', 'scores']
    assert vars(result).keys() == vars(type(result)(**dict(result.items()))).keys()
    assert len(result[result.scores > 0.75].cpu().numpy()) == 2
