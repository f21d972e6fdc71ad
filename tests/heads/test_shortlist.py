"""Trying the best few candidates first never changes a result."""

import pytest
import torch
from bench import zoo
from hypothesis import given, settings
from hypothesis import strategies as st
from toy import METAS, assert_identical, fcos, results

from mmdet_postproc.core.select import shortlist
from mmdet_postproc.heads.capture import Capture, capture_candidates

METHODS = [None, *(dict(type=kind) for kind in ('soft_nms', 'matrix_nms', 'wbf'))]
METHODS += [dict(type='nms', iou_threshold=iou) for iou in (0.1, 0.6)]
OPTIONS = dict(
    conf_thr=st.sampled_from([0.5, 0.97, [0.9, 0.1, 0.5]]),
    max_per_class=st.sampled_from([1, 4]),
    calibration=st.just([(0.9, 0.5)]),
    multi_label=st.just(False),
    consensus=st.just(0.5),
    voting=st.just('score'),
    max_candidates=st.sampled_from([10, 200]),
)


@settings(max_examples=150)
@given(
    st.integers(0, 99),
    st.sampled_from(METHODS),
    st.fixed_dictionaries({}, optional=OPTIONS),
    st.sampled_from([0, 1, 5, 20]),
    st.sampled_from([-1, 6]),
    st.booleans(),
)
def test_the_shortlist_equals_the_full_selection(
    seed, nms, postproc, max_per_img, min_bbox_size, tied
):
    cfg = dict(nms=nms, nms_pre=-1, max_per_img=max_per_img, min_bbox_size=min_bbox_size)
    head = fcos(postproc=dict(postproc, fusion='power', exponents=(2, 0)), **cfg)
    head.prior_generator.strides = [(8, 8), (16, 16)]
    torch.manual_seed(seed)
    cls, preds = ([torch.randn(2, c, side, side) for side in (12, 5)] for c in (3, 4))
    outputs = [m.round() if tied else m for m in cls], [m.abs() * 20 for m in preds]
    with capture_candidates([head], Capture()) as everything:
        expected = results(head, outputs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shortlist, '_MIN_CANDIDATES', 1)
        patch.setattr(shortlist, '_CANDIDATES_PER_DETECTION', 2)
        shortlist.attempts.cache_clear()
        assert_identical(results(head, outputs), expected)
    shortlist.attempts.cache_clear()
    assert len(everything.images) == len(METAS)


def test_max_candidates_may_choose_a_weak_class_score_for_its_factor():
    head = fcos(nms=None, nms_pre=-1, max_per_img=5, postproc=dict(fusion='none', max_candidates=5))
    torch.manual_seed(0)
    outputs = [[torch.randn(2, c, 12, 12).abs() * 3] for c in (3, 4)]
    outputs.append([-outputs[0][0].amax(1, keepdim=True)])
    head.prior_generator.strides = [(8, 8)]
    with capture_candidates([head], Capture()):
        expected = results(head, outputs)
    assert_identical(results(head, outputs), expected)


def test_only_the_shortlist_is_decoded():
    head = zoo.build_twin('RetinaHead', dict(nms_pre=-1, score_thr=0))
    torch.manual_seed(0)
    outputs = [[torch.randn(1, 9 * c, 16, 16) for _ in range(5)] for c in (80, 4)]
    with capture_candidates([head], Capture(all_candidates=False)) as capture:
        zoo.predict(head, outputs, METAS[:1])
    assert [len(answer.candidates.scores) for answer in capture.images] == [5 * 12 * 101]
