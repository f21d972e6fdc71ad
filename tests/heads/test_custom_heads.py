"""Users' own heads, fusions and suppression methods."""

import mmdet.models
import numpy as np
import pytest
import torch
from bench import zoo
from bench.heads import mapped
from mmdet.models import FCOSHead, GFLHead, PAAHead, RetinaHead
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from toy import (
    BATCH_HOOK,
    METAS,
    SINGLE_HOOK,
    A,
    B,
    C,
    assert_identical,
    assert_same,
    detect,
    fcos,
    maps,
    only_mmdet2,
    only_mmdet3,
    results,
    scene,
    scores,
)

from mmdet_postproc import (
    OptionError,
    PostProcFCOSHead,
    PostProcMixin,
    register_fusion,
    register_suppression,
)
from mmdet_postproc.heads import family
from mmdet_postproc.heads.dense.families import WithFactor

orders = pytest.mark.parametrize('order', [tuple, lambda bases: bases[::-1]], ids=['last', 'first'])


def predict_features(head):
    features = [torch.randn(1, 1, 4, 4)]
    with torch.no_grad():
        if zoo.MMDET2:
            return head.simple_test(features, METAS[:1])
        from mmdet.structures import DetDataSample

        return head.predict(features, [DetDataSample(metainfo=METAS[0])])


@orders
@pytest.mark.parametrize('name', zoo.HEADS)
def test_either_order_of_the_bases_is_the_twin(name, order):
    mine = type('Mine', (getattr(mmdet.models.dense_heads, name),), {})
    cfg = dict(postproc=dict(multi_label=False, max_per_class=1))
    head = zoo.build(name, type('Mixed', order((mine, PostProcMixin)), {}), cfg)
    outputs = scene(head)
    assert_identical(results(head, outputs), results(zoo.build_twin(name, cfg), outputs))


@orders
def test_an_existing_subclass_keeps_its_override_and_gets_the_options(order):
    def halved(self, *args, **kwargs):
        if args:
            args = (args[0], [2 * level for level in args[1]], *args[2:])
        else:
            kwargs['bbox_pred_list'] = [2 * level for level in kwargs['bbox_pred_list']]
        return getattr(super(mine, self), SINGLE_HOOK)(*args, **kwargs)

    mine = type('Mine', (GFLHead,), {SINGLE_HOOK: halved})
    cfg = dict(postproc=dict(multi_label=False))
    head = zoo.build('GFLHead', type('Mixed', order((mine, PostProcMixin)), {}), cfg)
    cls, preds = scene(head)
    expected = results(zoo.build_twin('GFLHead', cfg), (cls, [2 * level for level in preds]))
    assert_identical(results(head, (cls, preds)), expected)


def test_a_subclass_of_the_mixin_runs_from_behind_the_stock_head():
    class Shifting(PostProcMixin):
        def postproc_decode(self, picks):
            return super().postproc_decode(picks) + picks.strides[:, :1]

    head = fcos(type('Mixed', (FCOSHead, Shifting), {}))
    assert detect([(A, 0, 0.9, 1)], head).boxes.tolist() == [[8, 8, 18, 18]]


def test_a_hook_that_would_be_shadowed_shows_the_order():
    other = type('Other', (BaseDenseHead,), {'_bbox_post_process': None})
    with pytest.raises(TypeError, match=r'class Mine\(Other, FCOSHead, PostProcMixin\)'):
        type('Mine', (FCOSHead, other, PostProcMixin), {})


def test_an_override_that_the_plugin_would_bypass_is_refused():
    with pytest.raises(TypeError, match='score_voting would never run'):
        type('Mine', (PAAHead, PostProcMixin), {'score_voting': None})


@only_mmdet3
def test_an_override_in_the_style_of_stock_yolox_cannot_lose_the_objectness():
    stock = mmdet.models.YOLOXHead
    mine = type('Mine', (stock, PostProcMixin), {'_bbox_post_process': stock._bbox_post_process})
    head = zoo.build('YOLOXHead', mine)
    with pytest.raises(ValueError, match='score_factors unfused'):
        results(head, scene(head))


def own_selection(**test_cfg):
    stock_code = getattr(BaseDenseHead, SINGLE_HOOK)
    return fcos(type('Own', (FCOSHead, PostProcMixin), {SINGLE_HOOK: stock_code}), **test_cfg)


def test_a_head_that_selects_by_itself_gets_the_later_stages():
    rows = [(A, 0, 0.8, 0.5), (B, 0, 0.6, 0.1)]
    assert scores(rows, own_selection(postproc=dict(fusion='sqrt', max_per_class=1))) == [0.6325]
    assert scores(rows, own_selection(score_thr=0.3, postproc=dict(threshold_on='fused'))) == [0.4]


def test_a_head_that_selects_by_itself_gets_its_classes_merged_and_dropped():
    rows = [(A, 2, 0.9, 1), (A, 1, 0.85, 1), (B, 0, 0.8, 1), (C, 1, 0.7, 1)]
    result = detect(rows, own_selection(postproc=dict(keep_classes=[1], merge_classes={1: [2]})))
    assert (result.boxes.tolist(), result.labels.tolist()) == ([list(A), list(C)], [1, 1])


@pytest.mark.parametrize(
    'postproc',
    [dict(topk_on='fused'), dict(multi_label=False), dict(threshold_on='fused', fusion='sqrt')],
)
def test_a_head_that_selects_by_itself_rejects_selection_options(postproc):
    with pytest.raises(OptionError, match='cannot be applied.*postproc_decode'):
        scores([(A, 0, 0.8, 0.5)], own_selection(postproc=postproc))


def fusing_by_itself(body=(), **test_cfg):
    """As mmyolo's heads do: it multiplies the factor in, and passes none on."""

    def finish(self, *args, **kwargs):
        if zoo.MMDET2:
            fused = [score * factor for score, factor in zip(args[0], args[7])]
            return PostProcMixin._bbox_post_process(self, fused, *args[1:7])
        kwargs['results'].scores *= kwargs['results'].pop('score_factors')
        return PostProcMixin._bbox_post_process(self, **kwargs)

    hooks = {SINGLE_HOOK: getattr(BaseDenseHead, SINGLE_HOOK), '_bbox_post_process': finish}
    return fcos(type('Own', (FCOSHead, PostProcMixin), dict(body, **hooks)), **test_cfg)


@pytest.mark.parametrize(
    'postproc',
    [
        dict(multi_label=True),
        dict(multi_label=False),
        dict(fusion='none'),
        dict(fusion='power', exponents=(2, 0)),
        dict(threshold_on='cls'),
    ],
)
def test_a_head_that_fuses_by_itself_refuses_what_it_would_ignore(postproc):
    rows = [(A, 0, 0.8, 0.5), (B, 0, 0.6, 0.1)]
    assert scores(rows, fusing_by_itself(postproc=dict(max_per_class=1))) == [0.4]
    with pytest.raises(OptionError, match='cannot be applied'):
        scores(rows, fusing_by_itself(postproc=postproc))
    if len(postproc) == 1:
        with pytest.raises(OptionError, match='cannot be applied'):
            scores(rows, fusing_by_itself(dict(postproc_defaults=postproc)))


def test_class_defaults_are_checked():
    with pytest.raises(OptionError, match="did you mean 'fusion'"):
        type('Mine', (FCOSHead, PostProcMixin), dict(postproc_defaults=dict(fuson='sqrt')))
    kind = type('Mine', (RetinaHead, PostProcMixin), dict(postproc_defaults=dict(fusion='sqrt')))
    with pytest.raises(OptionError, match='needs a score factor'):
        zoo.build('RetinaHead', kind)


def test_sabl_with_anchors_of_its_own():
    def get_anchors(self, *args, **kwargs):
        usual = mmdet.models.SABLRetinaHead.get_anchors(self, *args, **kwargs)
        return [[level + 3 + image for level in own] for image, own in enumerate(usual)]

    mine = type('Mine', (mmdet.models.SABLRetinaHead,), dict(get_anchors=get_anchors))
    stock = zoo.build('SABLRetinaHead', mine)
    twin = zoo.build('SABLRetinaHead', type('Mixed', (mine, PostProcMixin), {}))
    assert_same(results(twin, scene(stock)), results(stock, scene(stock)))


def test_gfl_with_other_bins():
    stock, twin = zoo.build('GFLHead'), zoo.build_twin('GFLHead')
    outputs = scene(stock)
    results(twin, outputs)
    for head in (stock, twin):
        head.integral.project.data.pow_(1.2)
    assert_same(results(twin, outputs), results(stock, outputs))


@pytest.mark.parametrize('name', ['FCOSHead', 'YOLOXHead', 'SABLRetinaHead'])
def test_an_override_gets_float32_under_fp16(name):
    seen = set()

    def noting(self, *args, **kwargs):
        mapped(lambda level: seen.add(level.dtype), (args or list(kwargs.values()))[:2])
        return getattr(super(mine, self), SINGLE_HOOK)(*args, **kwargs)

    mine = type('Mine', (zoo.TWINS[f'PostProc{name}'],), {SINGLE_HOOK: noting})
    head = zoo.build(name, mine)
    head.fp16_enabled = True
    halves = mapped(torch.Tensor.half, scene(head))
    assert_identical(results(head, halves), results(zoo.build_twin(name), halves))
    assert seen == {torch.float32}


@only_mmdet2
def test_views_are_mapped_back_by_the_heads_own_method():
    from bench.options import view_merger

    def merge_aug_bboxes(self, boxes, scores, metas):
        return boxes[0] + 1, scores[0]

    head = fcos(type('Mine', (PostProcFCOSHead,), dict(merge_aug_bboxes=merge_aug_bboxes)))
    dets, _ = view_merger(head, None, None)([maps(head, [(A, 0, 0.9, 1)])], METAS[:1])
    assert dets[:, :4].tolist() == [[1, 1, 11, 11]]


def test_a_head_that_skips_the_plugin_cannot_drop_options():
    def skipping(self, *args, **kwargs):
        return getattr(fcos('FCOSHead', score_thr=0), BATCH_HOOK)(*args, **kwargs)

    kind = type('Skipping', (PostProcFCOSHead,), {BATCH_HOOK: skipping})
    head = fcos(kind)
    head.conv_reg.bias.data.fill_(5)
    assert len(predict_features(head)) == 1
    head.test_cfg.postproc = dict(max_per_class=1)
    with pytest.raises(OptionError, match='without reaching the plugin.*max_per_class'):
        predict_features(head)


def test_a_factor_known_only_at_prediction_time():
    class IoUAware(RetinaHead, PostProcMixin):
        def forward_single(self, x):
            raise NotImplementedError

    postproc = dict(fusion='power', exponents=(0.5, 0.5))
    head = zoo.build('RetinaHead', IoUAware, dict(postproc=postproc))
    cls, preds = scene(head)
    certain = [torch.full_like(level[:, :9], 100.0) for level in preds]
    plain = results(zoo.build_twin('RetinaHead'), (cls, preds))
    assert_same(
        results(head, (cls, preds, certain)), [r._replace(scores=r.scores**0.5) for r in plain]
    )
    with pytest.raises(OptionError, match='needs a score factor'):
        results(head, (cls, preds))


def test_a_factor_from_decoding_may_lift_a_score_over_the_threshold():
    def postproc_decode(self, picks):
        return super(kind, self).postproc_decode(picks), torch.full((len(picks.preds),), 3.0)

    kind = type('Lifting', (FCOSHead, PostProcMixin), dict(postproc_decode=postproc_decode))
    head = fcos(kind, score_thr=0.5, postproc=dict(threshold_on='fused'))
    outputs = maps(head, [(A, 0, 0.2, 1), (B, 0, 0.1, 1)])[:2]
    assert zoo.unpack(zoo.predict(head, outputs, METAS[:1])[0]).scores == pytest.approx([0.6])


def test_a_registered_fusion_can_rank_and_threshold():
    register_fusion('larger', force=True)(np.maximum)
    rows = [(A, 0, 0.3, 0.9), (B, 0, 0.8, 0.1)]
    postproc = dict(fusion='larger', threshold_on='fused', topk_on='fused')
    assert scores(rows, classes=1, score_thr=0.5, nms_pre=1, postproc=postproc) == [0.9]
    with pytest.raises(OptionError, match='already registered'):
        register_fusion('larger')(np.minimum)
    register_fusion('larger', force=True)(lambda s, f: s[:1])
    with pytest.raises(ValueError, match='one score for each'):
        scores(rows, postproc=dict(fusion='larger'))


def test_a_registered_suppression_runs_per_class_with_checked_keys():
    @register_suppression('best', force=True)
    def best(boxes, scores, scale):
        return [0], scores[:1] * scale

    rows = [(A, 0, 0.6, 1), (B, 0, 0.8, 1), (A, 1, 0.9, 1)]
    assert scores(rows, nms=dict(type='best', scale=0.5)) == [0.45, 0.4]
    assert scores(rows, nms=dict(type='best', scale=1, class_agnostic=True)) == [0.9]
    with pytest.raises(OptionError, match="did you mean 'scale'"):
        fcos(nms=dict(type='best', scal=0.5))
    with pytest.raises(OptionError, match='needs scale'):
        fcos(nms=dict(type='best'))
    with pytest.raises(OptionError, match='built in'):
        register_suppression('nms')(best)
    register_suppression('best', force=True)(lambda boxes, scores: ([7], [0.5]))
    with pytest.raises(ValueError, match='distinct indices'):
        scores(rows, nms=dict(type='best'))


@only_mmdet3
def test_horizontal_boxes_stay_horizontal_boxes():
    config = zoo.model_config('RetinaHead').bbox_head
    boxed = {
        key: dict(config[key], use_box_type=True) for key in ('bbox_coder', 'anchor_generator')
    }
    plain = zoo.build('RetinaHead')
    outputs = scene(plain)
    ours = zoo.predict(zoo.build_twin('RetinaHead', **boxed), outputs, METAS, rescale=True)
    assert type(ours[0].bboxes).__name__ == 'HorizontalBoxes'
    assert_same(list(map(zoo.unpack, ours)), results(plain, outputs, rescale=True))


@only_mmdet3
@pytest.mark.parametrize('overridden', [False, True])
def test_rotated_boxes_are_handed_to_mmcv(overridden):
    from mmdet.structures.bbox import BaseBoxes

    def rescale_(self, factors):
        self.tensor[:, :4] *= torch.tensor(factors * 2)

    unused = dict.fromkeys(BaseBoxes.__abstractmethods__)
    sides = {
        name: property(lambda s, i=i: s.tensor[:, i]) for name, i in (('widths', 2), ('heights', 3))
    }
    rotated = type('Rotated', (BaseBoxes,), {**unused, **sides, 'rescale_': rescale_, 'box_dim': 5})

    class Coder:
        encode_size = 5

        def decode(self, points, preds, max_shape):
            return rotated(
                torch.cat((points + preds[:, :2], preds[:, 2:4].exp() * 9, preds[:, 4:]), 1)
            )

    def passing(self, *args, **kwargs):
        return PostProcFCOSHead._bbox_post_process(self, *args, **kwargs)

    kind = type('Mine', (PostProcFCOSHead,), {'_bbox_post_process': passing} if overridden else {})
    cfg = dict(nms=dict(type='nms_rotated', iou_threshold=0.1), min_bbox_size=3)
    stock, twin = fcos('FCOSHead', **cfg), fcos(kind, **cfg)
    stock.bbox_coder = twin.bbox_coder = Coder()
    torch.manual_seed(0)
    outputs = [[torch.randn(2, channels, 6, 6)] for channels in (3, 5, 1)]
    assert type(zoo.predict(twin, outputs, METAS)[0].bboxes) is rotated
    assert_same(results(twin, outputs, rescale=True), results(stock, outputs, rescale=True))
    twin.test_cfg.postproc = dict(max_per_class=2)
    assert [len(result.scores) for result in results(twin, outputs)] == [6, 6]
    for key, value in dict(consensus=0.5, box_correction=(0.1, 0, 0, 0)).items():
        twin.test_cfg.postproc = {key: value}
        with pytest.raises(OptionError, match=f'{key} needs upright boxes'):
            results(twin, outputs)
    twin.test_cfg.postproc, twin.test_cfg.nms.type = None, 'nms'
    with pytest.raises(OptionError, match="needs upright boxes.*'nms_rotated'"):
        results(twin, outputs)


@only_mmdet3
def test_a_loss_with_its_own_channels():
    changes = dict(loss_cls=dict(type='SeesawLoss', num_classes=80))
    stock, twin = zoo.build('RetinaHead', **changes), zoo.build_twin('RetinaHead', **changes)
    stock.cls_out_channels = twin.cls_out_channels = 82
    torch.manual_seed(0)
    outputs = [[torch.randn(2, 9 * channels, 3, 3) * 2 for _ in range(5)] for channels in (82, 4)]
    for head in (stock, twin):  # this loss scores the background too, in a last column
        activate = head.loss_cls.get_activation
        head.loss_cls.get_activation = lambda logits, activate=activate: activate(logits)[:, :-1]
    assert_same(results(twin, outputs), results(stock, outputs))


def test_a_family_is_one_declaration(monkeypatch):
    monkeypatch.setattr(family, 'FAMILIES', dict(family.FAMILIES))
    body = {'__module__': 'mmdet.models.dense_heads.new_head', SINGLE_HOOK: None}
    stock = type('NewHead', (FCOSHead,), body)

    class New(WithFactor):
        heads, replaces = ['new_head.NewHead'], [SINGLE_HOOK]
        traits = dict(WithFactor.traits, fusion='sqrt')  # noqa: RUF012

        def decode(self, picks):
            return super().decode(picks) + 1

    found = detect([(A, 0, 0.9, 0.4)], fcos(type('Twin', (stock, PostProcMixin), {})))
    assert found.boxes.tolist() == [[1, 1, 11, 11]]
    assert found.scores == pytest.approx([0.6])
