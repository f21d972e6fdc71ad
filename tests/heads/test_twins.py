"""Every twin, built from the config that mmdet ships."""

import copy
import functools
import inspect
import pickle

import mmdet.models
import numpy as np
import pytest
import reference
import torch
from bench import zoo
from bench.heads import mapped
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from toy import (
    METAS,
    SINGLE_HOOK,
    assert_identical,
    assert_same,
    flat,
    only_mmdet3,
    results,
    scene,
)

import mmdet_postproc
from mmdet_postproc.heads.family import family_of, refusal
from mmdet_postproc.heads.hooks import REGISTRY
from mmdet_postproc.heads.twins import MIXINS, TWINS

every_head = pytest.mark.parametrize('name', zoo.HEADS)


@functools.lru_cache(maxsize=None)
def pair(name):
    stock = zoo.build(name)
    return stock, zoo.build_twin(name), scene(stock)


def with_cfg(name, outputs=None, **changes):
    _, twin, usual = pair(name)
    return results(twin, outputs or usual, cfg=zoo.ConfigDict({**twin.test_cfg, **changes}))


@every_head
@pytest.mark.parametrize('rescale', [False, True])
def test_equals_stock_and_leaves_its_inputs_alone(name, rescale):
    stock, twin, outputs = pair(name)
    given = mapped(torch.clone, outputs)
    ours = results(twin, given, rescale=rescale)
    assert all(map(torch.equal, flat(given), flat(outputs)))
    assert_same(ours, results(stock, given, rescale=rescale))
    for result in ours:
        assert (np.diff(result.scores) <= 0).all()
        assert (result.boxes.dtype, result.labels.dtype) == (np.float32, np.int64)


@every_head
def test_equals_stock_on_the_outputs_of_its_own_layers(name):
    stock, twin, _ = pair(name)
    torch.manual_seed(0)
    twin.load_state_dict(stock.state_dict(), strict=True)
    maker = getattr(stock, 'square_anchor_generator', None) or stock.prior_generator
    channels = np.broadcast_to(stock.in_channels, len(maker.strides))
    features = [
        torch.randn(2, int(count), *(max(side // stride, 3) for side in (64, 96)))
        for count, (stride, _) in zip(channels, maker.strides)
    ]
    with torch.no_grad():
        outputs = twin(features)
    # New layers give nearly equal scores, so the top-k and the threshold must cut exactly.
    cfg = zoo.ConfigDict({**stock.test_cfg, 'score_thr': 1e-4, 'nms_pre': 40, 'max_per_img': 9999})
    cfg.nms = dict(type='nms', iou_threshold=1)
    if name == 'YOLOXHead' or (name == 'YOLOV3Head' and zoo.MMDET2):
        cfg.update(nms_pre=None, score_thr=0.05, max_per_img=-1)  # stock has no top-k
    assert_same(results(twin, outputs, cfg=cfg), results(stock, outputs, cfg=cfg))


@pytest.mark.parametrize('name', ['FCOSHead', 'RetinaHead', 'GFLHead', 'TOODHead', 'SSDHead'])
def test_without_nms_gives_the_stock_candidates_in_the_stock_order(name):
    stock, twin, outputs = pair(name)
    for ours, theirs in zip(*(results(h, outputs, with_nms=False) for h in (twin, stock))):
        assert np.array_equal(ours.labels, theirs.labels)
        np.testing.assert_allclose(ours.scores, theirs.scores, rtol=1e-6)
        np.testing.assert_allclose(ours.boxes, theirs.boxes, atol=1e-3)


@every_head
def test_obeys_the_limits(name):
    everything = with_cfg(name, max_per_img=-1, nms=None)
    capped = with_cfg(name, max_per_img=None, nms=None, postproc=dict(max_per_class=2))
    for full, few in zip(everything, capped):
        assert np.bincount(full.labels).max() > 2
        assert np.array_equal(np.bincount(few.labels), np.bincount(full.labels).clip(0, 2))
    assert [len(result.scores) for result in with_cfg(name, max_per_img=1)] == [1, 1]
    single = dict(multi_label=False, voting=None)
    levels = len(pair(name)[2][0])
    for result in with_cfg(name, nms_pre=1, nms=None, postproc=single):
        assert 0 < len(result.scores) <= levels
    for result in with_cfg(name, min_bbox_size=20, postproc=single):
        assert (result.boxes[:, 2:] - result.boxes[:, :2] > 20).all()


@every_head
def test_no_limit_drops_nothing(name):
    lifted = dict(score_thr=0.05, nms=None)
    assert_identical(
        with_cfg(name, nms_pre=-1, max_per_img=-1, **lifted),
        with_cfg(name, nms_pre=10**7, max_per_img=10**7, **lifted),
    )


@every_head
def test_one_label_for_each_prior(name):
    cfg = dict(score_thr=0.005, nms=None, nms_pre=-1, max_per_img=-1)
    many, one = (
        with_cfg(name, postproc=dict(multi_label=multi, voting=None), **cfg)[0]
        for multi in (True, False)
    )
    assert len(one.scores) < len(many.scores)
    best = {}
    for box, score in zip(many.boxes, many.scores):
        best.setdefault(box.tobytes(), score)
    assert set(best.values()) <= set(one.scores) <= set(many.scores)


@every_head
def test_threshold_on_the_fused_score(name):
    cfg = dict(nms=None, nms_pre=-1, max_per_img=-1)
    loose = with_cfg(name, score_thr=0.01, postproc=dict(threshold_on='fused', voting=None), **cfg)
    tight = with_cfg(name, score_thr=0.1, postproc=dict(threshold_on='fused', voting=None), **cfg)
    assert_same(tight, [zoo.Result(*(f[r.scores > 0.1] for f in r)) for r in loose])


@every_head
@pytest.mark.parametrize('kind', ['soft_nms', 'matrix_nms', 'wbf'])
def test_every_method_gives_what_the_function_does(name, kind):
    nms, plain = dict(type=kind), dict(voting=None)
    expected = []
    for found in with_cfg(name, score_thr=0.05, nms=None, max_per_img=-1, postproc=plain):
        dets, keep = mmdet_postproc.ops.batched_nms(*found, nms)
        expected.append(zoo.Result(dets[:20, :4], dets[:20, 4], found.labels[keep[:20]]))
    assert_same(with_cfg(name, score_thr=0.05, nms=nms, max_per_img=20, postproc=plain), expected)


@every_head
def test_consensus_rescores_the_candidates_once(name):
    cfg, expected = dict(score_thr=0.2, nms_pre=20, nms=None, max_per_img=-1), []
    for boxes, scores, labels in with_cfg(name, postproc=dict(voting=None), **cfg):
        rescored = reference.consensus(boxes, scores, labels, 0.5)
        best = np.argsort(-rescored)
        expected.append(zoo.Result(boxes[best], rescored[best], labels[best]))
    assert_same(with_cfg(name, postproc=dict(voting=None, consensus=0.5), **cfg), expected)


@every_head
def test_an_image_without_candidates(name):
    for result in with_cfg(name, score_thr=1):
        assert [field.shape for field in result] == [(0, 4), (0,), (0,)]


@every_head
@pytest.mark.parametrize('dtype', [torch.float16, torch.bfloat16, torch.float64])
def test_other_float_types_and_channels_last(name, dtype):
    outputs = mapped(lambda t: t.to(dtype, memory_format=torch.channels_last), pair(name)[2])
    widened = mapped(lambda t: t.float().contiguous(), outputs)
    assert_identical(with_cfg(name, outputs), with_cfg(name, widened))


@every_head
def test_non_finite_values_are_never_kept(name):
    torch.manual_seed(0)
    outputs = mapped(lambda t: t.masked_fill(torch.rand(t.shape) < 0.002, np.nan), pair(name)[2])
    for result in with_cfg(name, outputs):
        assert len(result.scores) > 0
        assert np.isfinite(result.boxes).all()
        assert np.isfinite(result.scores).all()


@every_head
@pytest.mark.parametrize('hook', [SINGLE_HOOK, '_bbox_post_process'])
def test_an_override_that_calls_super_runs_and_changes_nothing(name, hook):
    calls = []

    def override(self, *args, **kwargs):
        calls.append(hook)
        return getattr(super(subclass, self), hook)(*args, **kwargs)

    subclass = type('Watched', (TWINS[f'PostProc{name}'],), {hook: override})
    cfg = dict(postproc=dict(max_per_class=3, multi_label=False))
    outputs = pair(name)[2]
    ours = results(zoo.build(name, subclass, cfg), outputs, rescale=True)
    assert len(calls) == len(METAS)
    assert_identical(ours, results(zoo.build_twin(name, cfg), outputs, rescale=True))


@only_mmdet3
@pytest.mark.parametrize('name', [n for n in zoo.HEADS if 'Inst' in n or 'RTMDetIns' in n])
@pytest.mark.parametrize('rescale', [False, True])
def test_masks_and_kernels_stay_with_their_boxes(name, rescale):
    stock, twin, outputs = pair(name)
    for ours, theirs in zip(
        *(zoo.predict(h, outputs, METAS, rescale=rescale) for h in (twin, stock))
    ):
        assert set(ours.keys()) == set(theirs.keys())
        assert len(ours.keys()) > 4
        for key in set(ours.keys()) - {'bboxes', 'scores'}:
            assert torch.equal(ours[key], theirs[key]), key


@only_mmdet3
@every_head
def test_extra_fields_point_at_the_prior(name):
    _, twin, outputs = pair(name)
    postproc = dict(extra_fields=['class_scores', 'prior_inds', 'levels'], fusion='none')
    cfg = zoo.ConfigDict({**twin.test_cfg, 'postproc': postproc})
    for image, result in enumerate(zoo.predict(twin, outputs, METAS, cfg=cfg)):
        assert result.class_scores.shape == (len(result), twin.num_classes)
        own = result.class_scores[range(len(result)), result.labels]
        assert torch.allclose(own, result.scores)
        if 'YOLOV3' not in name:
            rows = [
                m[image].permute(1, 2, 0).reshape(-1, twin.cls_out_channels) for m in outputs[0]
            ]
            best = [rows[k][p, :80].argmax() for k, p in zip(result.levels, result.prior_inds)]
            assert torch.equal(torch.stack(best), result.class_scores.argmax(1))


@every_head
def test_same_constructor_and_survives_copying(name):
    stock, twin, outputs = pair(name)
    assert inspect.signature(type(twin)).parameters == inspect.signature(type(stock)).parameters
    assert getattr(mmdet_postproc, f'PostProc{name}') is REGISTRY.get(f'PostProc{name}')
    assert pickle.loads(pickle.dumps(type(twin))) is type(twin)
    if name in ('FCOSHead', 'YOLOXHead', 'PAAHead'):
        for clone in (copy.deepcopy(twin), pickle.loads(pickle.dumps(twin))):
            assert_identical(results(clone, outputs), results(twin, outputs))


def test_every_head_is_served_or_refused():
    roots = (BaseDenseHead, mmdet.models.BaseRoIHead, mmdet.models.BBoxHead)
    heads = [
        cls
        for cls in REGISTRY.module_dict.values()
        if inspect.isclass(cls) and cls.__module__.startswith('mmdet.')
        if '.dense_heads.' in cls.__module__ or issubclass(cls, roots)
    ]
    assert len(heads) > 60
    for cls in heads:
        if refusal(cls.__mro__) is None:
            is_served = f'PostProc{cls.__name__}' in TWINS or inspect.isabstract(cls)
            assert family_of(cls) and (is_served or issubclass(cls, roots[2])), cls
            continue
        for mixin in MIXINS.values():
            for bases in ((cls, mixin), (mixin, cls)):
                with pytest.raises(TypeError, match=r'does not serve \w+: it'):
                    type('Mine', bases, {})


@pytest.mark.parametrize(
    'name, changes',
    [
        ('RetinaHead', dict(bbox_coder=dict(type='DeltaXYWHBBoxCoder', clip_border=False))),
        ('RetinaHead', dict(bbox_coder=dict(type='LegacyDeltaXYWHBBoxCoder'))),
        ('RetinaHead', dict(loss_cls=dict(type='CrossEntropyLoss', use_sigmoid=False))),
        (
            'RetinaHead',
            dict(
                anchor_generator=dict(
                    type='LegacyAnchorGenerator', strides=[8, 16], ratios=[1, 2], scales=[4]
                )
            ),
        ),
        ('PAAHead', dict(score_voting=False)),
    ],
)
def test_other_coders_generators_and_activations(name, changes):
    stock, twin = zoo.build(name, **changes), zoo.build_twin(name, **changes)
    torch.manual_seed(0)
    with torch.no_grad():
        shapes = stock([torch.zeros(2, 256, 4, 5)] * stock.prior_generator.num_levels)
    outputs = mapped(lambda t: torch.randn_like(t) * 2, shapes)
    cfg = zoo.ConfigDict({**stock.test_cfg, 'nms': dict(type='nms', iou_threshold=1)})
    assert_same(results(twin, outputs, cfg=cfg), results(stock, outputs, cfg=cfg))


@every_head
def test_the_declared_parameters_are_those_of_the_stock_methods(name):
    stock, twin, _ = pair(name)
    for hook, declared in twin.postproc_profile.family.parameters.items():
        owner = BaseDenseHead if hook == '_bbox_post_process' else type(stock)
        theirs = [p for p in inspect.signature(getattr(owner, hook)).parameters if p != 'kwargs']
        assert ['self', *declared.names][: len(theirs)] == theirs
    if not zoo.MMDET2:
        with pytest.raises(TypeError, match='rescal'):
            zoo.predict(twin, pair(name)[2], METAS, rescal=True)


@every_head
def test_a_level_without_cells(name):
    def last_emptied(part):
        if torch.is_tensor(part):
            return part
        return [*part[:-1], mapped(lambda level: level[:, :, :0], part[-1])]

    def last_silenced(part):
        return [*part[:-1], torch.full_like(part[-1], float('nan'))]

    usual = pair(name)[2]
    expected = with_cfg(name, (last_silenced(usual[0]), *usual[1:]))
    assert_identical(with_cfg(name, tuple(map(last_emptied, usual))), expected)


@pytest.mark.parametrize(
    'name, key',
    [('PAAHead', 'nms_pre'), ('PAAHead', 'max_per_img'), ('YOLOV3Head', 'max_per_img')],
)
def test_a_count_of_zero_means_what_it_does_to_the_stock_head(name, key):
    stock, twin, outputs = pair(name)
    cfg = zoo.ConfigDict({**stock.test_cfg, 'nms_pre': 10**6, key: 0})
    ours, theirs = (results(head, outputs, cfg=cfg) for head in (twin, stock))
    assert list(map(zoo.mismatch, ours, theirs)) == [None, None]
    assert (len(ours[0].scores) > 0) == (name == 'PAAHead' or zoo.MMDET2)


@pytest.mark.parametrize('name', ['FCOSHead', 'RetinaHead', 'SABLRetinaHead'])
@pytest.mark.parametrize('clip_border', [None, 0, False, True])
def test_each_coder_reads_clip_border_in_its_own_way(name, clip_border):
    stock, twin, outputs = zoo.build(name), zoo.build_twin(name), pair(name)[2]
    stock.bbox_coder.clip_border = twin.bbox_coder.clip_border = clip_border
    assert_same(results(twin, outputs), results(stock, outputs))


def test_the_comparison_rejects_nan_in_the_plugins_results():
    theirs = zoo.Result(np.float32([[0, 0, 9, 9]]), np.float32([0.5]), np.array([0]))
    lost = theirs._replace(boxes=np.full((1, 4), np.nan, np.float32))
    assert zoo.mismatch(theirs, theirs) is None
    assert None not in (zoo.mismatch(lost, theirs), zoo.mismatch(theirs, lost))
