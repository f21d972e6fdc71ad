"""Merging views and models: the default method, and what runs where."""

import numpy as np
import pytest
import reference
from bench.scenes import clustered_boxes
from hypothesis import given
from hypothesis import strategies as st

from mmdet_postproc.core import pipeline
from mmdet_postproc.core.config.traits import HeadTraits
from mmdet_postproc.core.instances import Instances, pool
from mmdet_postproc.core.options import parse
from mmdet_postproc.views.plan import plan_views

HEAD = HeadTraits(has_factor=False, num_classes=3)
NMS, SOFT, WBF = dict(type='nms', iou_threshold=0.7), dict(type='soft_nms'), dict(type='wbf')
TUNED = dict(consensus=0.5, voting='paa', calibration=[(0.2, 0.6)], conf_thr=[0.1, 0.2, 0.3])
A, B = (0, 0, 10, 10), (0, 0, 10, 9)


def view(*rows):
    boxes, scores, labels = zip(*rows)
    return Instances(np.float32(boxes), np.float32(scores), np.int64(labels))


def merged(views, test_cfg, tta_cfg=None, head=HEAD):
    plan = plan_views((test_cfg, tta_cfg), head)
    finished = [pipeline.run(instances, plan.per_view) for instances in views]
    return pipeline.run(pool(finished), plan.merged, weights=[1] * len(views))


@given(st.integers(0, 2**16), st.sampled_from([1, 17, 200]), st.sampled_from([0, 0.55, 0.75]))
def test_matched_fusion_equals_the_reference(seed, count, threshold):
    rng = np.random.default_rng(seed)
    instances = Instances(*clustered_boxes(count, seed, 2), sources=rng.integers(3, size=count))
    weights = rng.uniform(0.2, 2, 3)
    stages = parse(dict(nms=dict(WBF, iou_threshold=threshold)), HEAD).stages
    result = pipeline.run(instances, stages, weights=weights)
    expected = reference.matched_wbf(
        *reference.arrays(instances), instances.sources, weights, threshold
    )
    assert sorted(result.indices) == sorted(expected)
    for row, box, score in zip(result.indices, result.boxes, result.scores):
        np.testing.assert_allclose([*box, score], expected[row], rtol=1e-6)


@pytest.mark.parametrize('postproc', [{}, TUNED, dict(class_groups=[[0, 2]], max_per_class=9)])
@pytest.mark.parametrize('nms', [None, NMS, SOFT, WBF, dict(type='matrix_nms', max_num=20)])
@pytest.mark.parametrize('tta_cfg', [None, dict(nms=WBF)])
def test_equal_views_give_what_one_gives(nms, postproc, tta_cfg):
    instances = Instances(*clustered_boxes(300, 0, 3))
    instances.boxes[:2] = (0, 0, 0, 0), (5, 5, 5, 9)
    instances.scores[:2] = 1
    cfg = dict(nms=nms, max_per_img=50, postproc=postproc if nms else {})
    alone = pipeline.run(instances, parse(cfg, HEAD).stages)
    assert all(
        map(
            np.array_equal,
            reference.arrays(merged([instances] * 3, cfg, tta_cfg)),
            reference.arrays(alone),
        )
    )


def test_by_default_views_that_agree_come_first():
    views = [view((A, 0.6, 0), ((50, 0, 60, 10), 0.9, 0)), view((B, 0.4, 0))]
    for test_cfg in (dict(nms=NMS), dict(nms=SOFT), None):
        result = merged(views, test_cfg)
        assert result.scores.tolist() == pytest.approx([0.5, 0.45])
        assert result.boxes[0].tolist() == pytest.approx([0, 0, 10, 9.6])


def test_the_limit_of_the_heads_method_holds_on_the_merged_result():
    views = [view((A, 0.6, 0)), view((A, 0.4, 1))]
    assert merged(views, dict(nms=dict(NMS, max_num=1))).labels.tolist() == [0]


@pytest.mark.parametrize(
    'tta_cfg',
    [dict(postproc=dict(class_groups=[[0, 1]])), dict(nms=dict(WBF, class_agnostic=True))],
)
def test_classes_that_the_merge_joins_also_compete_within_a_view(tta_cfg):
    views = [view((A, 0.9, 0), (B, 0.8, 1))] * 2
    assert merged(views, dict(nms=NMS), tta_cfg).labels.tolist() == [0]


def test_on_mmdet2_a_twin_without_options_merges_as_stock():
    def method(test_cfg, tta_cfg=None):
        head = HEAD._replace(has_tta_cfg=True)
        return plan_views((test_cfg, tta_cfg), head).merged.method.type

    assert method(dict(nms=SOFT)) == 'soft_nms'
    assert method(dict(nms=SOFT), {}) == method(dict(nms=SOFT, postproc=TUNED)) == 'wbf'


def test_rotated_boxes_keep_their_own_method():
    plan = plan_views((dict(nms=dict(type='nms_rotated', iou_threshold=0.1)), None), HEAD)
    assert (plan.per_view.suppression, plan.merged.method.type) == (None, 'nms_rotated')
