"""The twins of the DETR family's heads, and of the RPN."""

import copy
import functools
import inspect

import mmdet.models
import numpy as np
import pytest
import torch
from bench import row_heads, scenes, zoo
from toy import METAS, SINGLE_HOOK, assert_identical, assert_same, only_mmdet3

from mmdet_postproc import InputError, OptionError, PostProcQueryMixin, ops

every_head = pytest.mark.parametrize('name', row_heads.QUERY_HEADS)
NMS = dict(type='nms', iou_threshold=0.5)
QUERIES = 450


@functools.lru_cache(maxsize=None)
def built(name, kind):
    return row_heads.build_query(name, kind)


def found(head, *, cfg=None, **kwargs):
    head = copy.copy(head)
    if cfg is not None:
        head.test_cfg = zoo.ConfigDict(cfg)
    outputs = row_heads.query_outputs(head, QUERIES, 0, len(METAS))
    return list(map(zoo.unpack, row_heads.predict_query(head, outputs, METAS, **kwargs)))


@every_head
@pytest.mark.parametrize('keys', [{}, dict(rescale=True), dict(rescale=False)])
def test_equals_stock(name, keys):
    stock, twin = built(name, None), built(name, True)
    twin.load_state_dict(stock.state_dict(), strict=True)
    assert_same(found(twin, **keys), found(stock, **keys))


@only_mmdet3
@pytest.mark.parametrize('name', ['DETRHead', 'DINOHead'])
def test_without_max_per_img_it_takes_as_many_as_there_are_queries(name):
    assert_same(found(built(name, True), cfg={}), found(built(name, None), cfg={}))


@every_head
def test_the_declared_parameters_are_those_of_the_stock_methods(name):
    for hook, declared in built(name, True).postproc_profile.family.parameters.items():
        theirs = inspect.signature(getattr(built(name, None), hook)).parameters
        assert list(declared.names[: len(theirs)]) == list(theirs)
        assert declared.rescales == theirs['rescale'].default


@every_head
@pytest.mark.parametrize('nms', [NMS, dict(type='soft_nms'), dict(type='wbf')])
def test_suppression_sees_every_pair_over_the_threshold(name, nms):
    twin, expected = built(name, True), []
    for candidates in found(twin, cfg=dict(score_thr=0.002, max_per_img=-1)):
        assert candidates.scores.min() > 0.002
        dets, keep = ops.batched_nms(*candidates, nms)
        expected.append(zoo.Result(dets[:50, :4], dets[:50, 4], candidates.labels[keep[:50]]))
    assert_same(found(twin, cfg=dict(score_thr=0.002, max_per_img=50, nms=nms)), expected)


@every_head
def test_thresholds_and_caps(name):
    cfg = dict(max_per_img=300, postproc=dict(conf_thr={'default': 0.1, 0: 1}, max_per_class=2))
    for result in found(built(name, True), cfg=cfg):
        assert np.bincount(result.labels).max() == 2
        assert result.labels.min() > 0
        assert result.scores.min() >= 0.1


@every_head
def test_an_override_that_calls_super_runs_and_changes_nothing(name):
    calls = []

    def override(self, *args, **kwargs):
        calls.append(name)
        return getattr(super(kind, self), SINGLE_HOOK)(*args, **kwargs)

    kind = type('Mine', (getattr(mmdet.models, name),), {SINGLE_HOOK: override})
    mixed = row_heads.build_query(name, type('Mixed', (PostProcQueryMixin, kind), {}))
    cfg = dict(max_per_img=50, nms=NMS)
    assert_same(found(mixed, cfg=cfg), found(built(name, True), cfg=cfg))
    assert len(calls) == 2


@only_mmdet3
@every_head
def test_extra_fields_point_at_the_query(name):
    head = row_heads.build_query(
        name, True, postproc=dict(extra_fields=['class_scores', 'prior_inds'])
    )
    outputs = row_heads.query_outputs(head, QUERIES, 0, len(METAS))
    for boxes, result in zip(outputs[1][-1], row_heads.predict_query(head, outputs, METAS)):
        assert result.class_scores.shape == (len(result), 80)
        assert torch.equal(result.class_scores[range(len(result)), result.labels], result.scores)
        widths = result.bboxes[:, 2] - result.bboxes[:, 0]
        assert torch.corrcoef(torch.stack((widths, boxes[result.prior_inds, 2])))[0, 1] > 0.9


@only_mmdet3
@pytest.mark.parametrize('prompts', [[{1: [1, 2], 2: [4]}, row_heads.PROMPT], [None, {1: [3]}]])
def test_grounding_dino_with_a_prompt_for_each_image(prompts):
    ours, theirs = (
        found(built('GroundingDINOHead', kind), batch_token_positive_maps=prompts)
        for kind in (True, None)
    )
    assert_same(ours, theirs)


@only_mmdet3
def test_grounding_dinos_options_follow_the_prompt():
    head, prompts = built('GroundingDINOHead', True), [{1: [1, 2], 2: [4]}] * 2
    cfg = dict(postproc=dict(class_names=['cat', 'dog'], max_per_class=dict(cat=1, dog=2)))
    for result in found(head, cfg=cfg, batch_token_positive_maps=prompts):
        assert sorted(result.labels) == [0, 1, 1]
    with pytest.raises(InputError, match='for 2 classes, but the prompt has 80'):
        found(head, cfg=cfg)
    with pytest.raises(OptionError, match='chunked_size'):
        found(head, cfg=dict(cfg, chunked_size=40), batch_token_positive_maps=prompts)


@only_mmdet3
@pytest.mark.parametrize(
    ('given', 'moves'),
    [([(0, 0, 0, 0), (0, 0, -0.1, 0)], [False, True]), ((0, 0, -0.1, 0), [True, True])],
)
def test_grounding_dinos_box_correction_follows_the_prompt(given, moves):
    head, prompts = built('GroundingDINOHead', True), [{1: [1, 2], 2: [4]}] * 2
    plain, moved = (
        found(head, cfg=dict(postproc=own), batch_token_positive_maps=prompts)[0]
        for own in ({}, dict(box_correction=given))
    )
    assert set(plain.labels) == {0, 1}
    assert np.array_equal(moved.boxes[:, 2] < plain.boxes[:, 2], np.take(moves, plain.labels))


def test_detrs_twin_weighs_the_background_and_loads_as_the_stock_class_does():
    stock, twin = built('DETRHead', None), built('DETRHead', True)
    assert torch.equal(twin.loss_cls.class_weight, stock.loss_cls.class_weight)
    assert twin.bg_cls_weight == stock.bg_cls_weight == 0.1
    assert inspect.signature(type(twin)).parameters == inspect.signature(type(stock)).parameters
    if zoo.MMDET2:
        early = {
            k.replace('.attentions.0.', '.self_attn.'): v for k, v in stock.state_dict().items()
        }
        assert early.keys() != stock.state_dict().keys()
        twin.load_state_dict(early, strict=True)


def test_a_stock_query_head_names_its_twin():
    with pytest.raises(OptionError, match="'PostProcDETRHead'"):
        row_heads.build_query('DETRHead', postproc=dict(conf_thr=0.3))


def proposed(head, **kwargs):
    outputs = scenes.head_outputs(head, (128, 160), 12, 0, len(METAS))
    return list(map(row_heads.unpack_proposals, zoo.predict(head, outputs, METAS, **kwargs)))


@pytest.mark.parametrize(
    'changes',
    [
        {},
        dict(nms_pre=0, max_per_img=5000),
        dict(nms_pre=50, min_bbox_size=16),
        dict(nms=dict(NMS, class_agnostic=True)),
        dict(nms=dict(type='soft_nms', iou_threshold=0.5), max_per_img=50),
    ],
)
@pytest.mark.parametrize('rescale', [False, True])
def test_the_rpn_gives_stocks_proposals(changes, rescale):
    ours, theirs = (
        proposed(row_heads.build_rpn(k, **changes), rescale=rescale) for k in (True, None)
    )
    assert_same(ours, theirs)


def test_the_rpn_accepts_class_independent_options():
    usual = proposed(row_heads.build_rpn(True))
    ours = proposed(row_heads.build_rpn(True, postproc=dict(conf_thr=0.01)))
    assert_identical(ours, [zoo.Result(*(f[r.scores >= 0.01] for f in r)) for r in usual])
    with pytest.raises(OptionError, match='max_per_class=1 .* no meaning'):
        row_heads.build_rpn(True, postproc=dict(max_per_class=1))
