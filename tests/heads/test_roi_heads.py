"""The twins of the RoI heads, on random features and the configs that mmdet ships."""

import copy
import functools
import pickle

import mmdet.models
import numpy as np
import pytest
import torch
from bench import row_heads, zoo
from toy import BATCH_HOOK, METAS, assert_identical, assert_same, only_mmdet2, only_mmdet3

from mmdet_postproc import OptionError, PostProcMixin, PostProcRoIMixin, ops

every_head = pytest.mark.parametrize('name', row_heads.ROI_HEADS)
FASTER = 'StandardRoIHead'
FEW = dict(max_per_img=6)  # each mask takes a while


def counts(head):
    return (6, 6) if 'Sparse' in type(head).__name__ else (9, 6)


def segmented(head, rescale=True, proposals=None):
    batch = row_heads.predict_roi(head, METAS, proposals or counts(head), rescale)
    return list(map(row_heads.unpack_roi, batch))


def found(head, proposals=(60, 40)):
    return [each.found for each in segmented(head, proposals=proposals)]


@functools.lru_cache(maxsize=None)
def faster(kind=True):
    return row_heads.build_roi(FASTER, kind)


def with_cfg(kind=True, **changes):
    head = faster(kind)
    usual = head.test_cfg
    try:
        head.test_cfg = zoo.ConfigDict({**usual, **changes})
        return found(head)
    finally:
        head.test_cfg = usual


def box_head_class(**body):
    kind = type('MyBoxHead', (mmdet.models.Shared2FCBBoxHead,), body)
    model = row_heads.model_config(FASTER)
    model.roi_head.bbox_head.type = kind
    return kind, model


@every_head
def test_equals_stock_with_its_masks_and_takes_options(name):
    stock, twin = (row_heads.build_roi(name, kind, **FEW) for kind in (None, True))
    twin.load_state_dict(stock.state_dict(), strict=True)
    ours, theirs = segmented(twin), segmented(stock)
    assert_same([each.found for each in ours], [each.found for each in theirs])
    # Stock QueryInst on mmdet 2 gives every image the last one's choice of masks.
    for own, other in list(zip(ours, theirs))[-1 if name == 'SparseRoIHead, masks' else 0 :]:
        assert (own.masks is None) == (not twin.with_mask)
        if twin.with_mask:
            order = (np.lexsort((each.found.scores, each.found.labels)) for each in (own, other))
            assert (own.masks[next(order)] != other.masks[next(order)]).mean() < 1e-3

    best = int(ours[0].found.labels[ours[0].found.scores.argmax()])
    twin.test_cfg.update(max_per_img=3, postproc=dict(max_per_class={'default': 1, best: 0}))
    for each in segmented(twin):
        labels = each.found.labels.tolist()
        assert 0 < len(labels) == len(set(labels))
        assert best not in labels
        assert each.masks is None or len(each.masks) == len(labels)
    twin.test_cfg.score_thr = 1
    assert [len(each.found.scores) for each in segmented(twin)] == [0, 0]


@pytest.mark.parametrize('rescale', [False, True])
@pytest.mark.parametrize('proposals', [(60, 40), (0, 30), (1, 1)])
@pytest.mark.parametrize(
    'changes', [{}, dict(max_per_img=0), dict(nms=dict(type='soft_nms', method='naive'))]
)
def test_faster_rcnn_equals_stock(rescale, proposals, changes):
    heads = [copy.copy(faster(None)), copy.deepcopy(faster())]
    for head in heads:
        head.test_cfg = zoo.ConfigDict({**head.test_cfg, **changes})
    theirs, ours = ([each.found for each in segmented(h, rescale, proposals)] for h in heads)
    assert_same(ours, theirs)


@pytest.mark.parametrize('kind', ['soft_nms', 'matrix_nms', 'wbf'])
def test_every_method_gives_what_the_function_does(kind):
    nms, expected = dict(type=kind, class_agnostic=True), []
    for candidates in with_cfg(nms=None, max_per_img=-1):
        dets, keep = ops.batched_nms(*candidates, nms)
        expected.append(zoo.Result(dets[:20, :4], dets[:20, 4], candidates.labels[keep[:20]]))
    ours = with_cfg(nms=nms, max_per_img=20)
    assert_same(ours, expected)


def test_the_options_of_the_selection():
    everything = dict(nms=None, max_per_img=-1, score_thr=0)
    one_each = with_cfg(**everything, postproc=dict(multi_label=False))
    assert [len(each.scores) for each in one_each] == [60, 40]
    assert [len(each.scores) for each in with_cfg(**everything, nms_pre=70)] == [70, 70]
    for each in with_cfg(min_bbox_size=12):
        assert (each.boxes[:, 2:] - each.boxes[:, :2]).min() > 12


@only_mmdet3
def test_extra_fields_point_at_the_roi():
    fields = dict(extra_fields=['class_scores', 'prior_inds'])
    head = row_heads.build_roi('StandardRoIHead, masks', True, **FEW, postproc=fields)
    for result, count in zip(row_heads.predict_roi(head, METAS, (9, 6)), (9, 6)):
        assert result.class_scores.shape == (len(result.masks), 80)
        assert torch.equal(result.class_scores[range(len(result)), result.labels], result.scores)
        assert result.prior_inds.max() < count


@pytest.mark.parametrize(
    'postproc, message',
    [
        (dict(fusion='sqrt'), 'needs a score factor'),
        (dict(extra_fields=['levels']), 'needs mmdet 3|choose from class_scores, prior_inds'),
        (dict(conf_thr=[0.5]), 'there are 80 classes'),
    ],
)
def test_options_without_a_meaning_fail_at_build(postproc, message):
    with pytest.raises(OptionError, match=message):
        row_heads.build_roi(FASTER, True, postproc=postproc)


def test_sabl_fuses_the_confidence_of_its_buckets():
    def scores(**postproc):
        cfg = dict(nms=None, max_per_img=-1, postproc=postproc)
        return found(row_heads.build_roi('StandardRoIHead, SABL', True, **cfg), (9, 6))[0].scores

    np.testing.assert_allclose(scores(fusion='sqrt') ** 2, scores(), rtol=1e-5)
    assert 0.05 < scores(threshold_on='fused').min() > scores().min()


def test_a_caller_without_a_config_gets_every_roi_as_from_stock():
    torch.manual_seed(0)
    given = [torch.rand(5, width) for width in (5, 81, 320)]
    if zoo.MMDET2:
        ours, theirs = (faster(k).bbox_head.get_bboxes(*given, (9, 9), 1.0) for k in (True, None))
    else:
        raw = (faster(k).bbox_head.predict_by_feat(*zip(given), METAS[:1]) for k in (True, None))
        ours, theirs = ((result.bboxes, result.scores) for (result,) in raw)
    assert ours[1].shape == (5, 81)
    assert all(map(torch.equal, ours, theirs))


def test_copies_follow_their_own_config():
    for clone in (copy.deepcopy(faster()), pickle.loads(pickle.dumps(faster()))):
        assert_identical(found(clone), found(faster()))
        clone.test_cfg.postproc = dict(max_per_class=1)
        assert np.bincount(found(clone)[0].labels).max() == 1
        assert [name for name, _ in clone.named_modules() if 'roi_head' in name] == []
    assert np.bincount(found(faster())[0].labels).max() > 1


def test_a_box_head_that_is_put_in_later_gets_the_options():
    head = row_heads.build_roi(FASTER, True, postproc=dict(max_per_class=1))
    head.bbox_head = copy.deepcopy(faster(None).bbox_head)
    assert np.bincount(found(head)[0].labels).max() == 1


@pytest.mark.parametrize('order', [tuple, lambda bases: bases[::-1]], ids=['last', 'first'])
def test_a_users_roi_head(order):
    def postproc_decode(self, picks):
        return super(kind, self).postproc_decode(picks) * 2

    body = dict(postproc_decode=postproc_decode, postproc_defaults=dict(multi_label=False))
    kind = type('Mine', order((mmdet.models.StandardRoIHead, PostProcRoIMixin)), body)
    usual = with_cfg(postproc=dict(multi_label=False))
    doubled = [each._replace(boxes=each.boxes * 2) for each in usual]
    assert_same(found(row_heads.build_roi(FASTER, kind)), doubled)


def test_a_users_box_head_keeps_its_override():
    hook, calls = BATCH_HOOK if zoo.MMDET2 else '_predict_by_feat_single', []

    def override(self, *args, **kwargs):
        calls.append(hook)
        return getattr(super(kind, self), hook)(*args, **kwargs)

    kind, model = box_head_class(**{hook: override})
    options = dict(postproc=dict(max_per_class=1))
    head = row_heads.build_head(model.roi_head, {**model.test_cfg.rcnn, **options}, True)
    assert_identical(found(row_heads.confident(head)), with_cfg(**options))
    assert len(calls) == 2


def test_a_users_box_head_that_skips_the_plugin_cannot_drop_options():
    def skipping(self, *args, **kwargs):
        cfg = zoo.ConfigDict(self.test_cfg, postproc=None)
        kwargs['cfg' if zoo.MMDET2 else 'rcnn_test_cfg'] = cfg
        return getattr(faster(None).bbox_head, BATCH_HOOK)(*args, **kwargs)

    _, model = box_head_class(**{BATCH_HOOK: skipping})
    head = row_heads.confident(row_heads.build_head(model.roi_head, model.test_cfg.rcnn, True))
    assert_same(found(head), found(faster(None)))
    head.test_cfg.postproc = dict(max_per_class=1)
    with pytest.raises(OptionError, match='without reaching the plugin.*max_per_class'):
        found(head)


def test_each_kind_of_head_takes_its_own_mixin():
    with pytest.raises(TypeError, match='StandardRoIHead takes PostProcRoIMixin'):
        type('Mine', (mmdet.models.StandardRoIHead, PostProcMixin), {})
    with pytest.raises(TypeError, match='FCOSHead takes PostProcMixin'):
        type('Mine', (PostProcRoIMixin, mmdet.models.FCOSHead), {})


def test_tridents_branches_are_merged_as_by_stock_and_keep_the_caps():
    def merged(kind, **test_cfg):
        head = row_heads.build_roi('TridentRoIHead', kind, **test_cfg)
        head.test_branch_idx = -1
        batch = row_heads.predict_roi(head, METAS[:1] * 3, (4, 4, 4))
        return [row_heads.unpack_roi(result).found for result in batch]

    theirs = merged(None)
    assert_same(merged(True), theirs)
    assert np.bincount(theirs[0].labels).max() > 1
    (ours,) = merged(True, postproc=dict(max_per_class=1, calibration=[(0, 0), (1, 0.5)]))
    assert np.bincount(ours.labels).max() == 1
    assert ours.scores.max() == pytest.approx(theirs[0].scores.max() / 2)


@only_mmdet2
@torch.no_grad()
@pytest.mark.parametrize('name', [FASTER, 'CascadeRoIHead, SABL'])
def test_views_on_mmdet2(name):
    torch.manual_seed(0)
    features = [[torch.randn(1, 256, 128 // s, 160 // s) for s in (4, 8, 16, 32)] for _ in (0, 1)]
    metas = [[dict(METAS[0], flip=flip, flip_direction='horizontal')] for flip in (False, True)]
    boxes = [row_heads.proposals(20, (70, 90), 3, torch.Generator().manual_seed(0))[0]]

    def merged(kind, **test_cfg):
        head = row_heads.build_roi(name, kind, **test_cfg)
        return row_heads.unpack_roi(head.aug_test(features, boxes, metas, True)[0]).found

    assert_identical([merged(True)], [merged(None)])
    assert np.bincount(merged(True, postproc=dict(max_per_class=1)).labels).max() == 1
    one_class = dict(keep_classes=[1], merge_classes={1: list(range(2, 80))})
    assert set(merged(True, postproc=one_class).labels) == {1}


@only_mmdet3
@pytest.mark.parametrize(
    'name',
    [
        *(FASTER, 'StandardRoIHead, masks', 'StandardRoIHead, Seesaw', 'CascadeRoIHead'),
        *('HybridTaskCascadeRoIHead', 'GridRoIHead', 'MaskScoringRoIHead', 'SparseRoIHead'),
    ],
)
def test_extra_fields_are_there_without_proposals(name):
    head = row_heads.build_roi(
        name, True, postproc=dict(extra_fields=['class_scores', 'prior_inds'])
    )
    classes = row_heads.last_box_head(head).num_classes
    for counts in [(0,), (0, 0)] + ([] if 'Sparse' in name else [(0, 5)]):
        found = row_heads.predict_roi(head, METAS[: len(counts)], counts)[0]
        assert (found.class_scores.shape, found.class_scores.dtype) == ((0, classes), torch.float32)
        assert (found.prior_inds.shape, found.prior_inds.dtype) == ((0,), torch.int64)
