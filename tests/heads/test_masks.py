"""RTMDet-Ins's masks equal stock's, except for rounding at the threshold."""

import functools
import types

import pytest
import torch
from bench import scenes, zoo
from bench.masks import HEAD
from hypothesis import given, settings
from hypothesis import strategies as st
from toy import only_mmdet3

pytestmark = only_mmdet3
NETWORKS = [{}, dict(num_dyconvs=2), dict(num_dyconvs=4, dyconv_channels=5, num_prototypes=3)]
SCALES = st.one_of(st.sampled_from([1, 0.5, 2, 8, 25]), st.floats(0.3, 12))


@functools.lru_cache(maxsize=None)
def heads(network=0):
    changes = dict(NETWORKS[network], num_classes=3, in_channels=2, feat_channels=2)
    return zoo.build(HEAD, **changes), zoo.build_twin(HEAD, **changes)


def masks(head, outputs, meta, threshold=0.5, rescale=True):
    cfg = zoo.ConfigDict(head.test_cfg, mask_thr_binary=threshold, score_thr=0, max_per_img=6)
    return zoo.predict(head, outputs, [meta], cfg=cfg, rescale=rescale)[0].masks


def assert_stock_pixels(stock, twin, outputs, meta, threshold=0.5, rescale=True):
    ours = masks(twin, outputs, meta, threshold, rescale)
    slack = 2e-5 * (0 < threshold < 1)
    surely, maybe = (masks(stock, outputs, meta, threshold + d, rescale) for d in (slack, -slack))
    assert (ours.shape, ours.dtype) == (surely.shape, torch.bool)
    assert (surely <= ours).all()
    assert (ours <= maybe).all()
    return ours


@settings(max_examples=120, deadline=None)
@given(
    st.integers(0, 99),
    st.sampled_from(range(len(NETWORKS))),
    st.tuples(st.integers(5, 100), st.integers(5, 100)),
    st.tuples(SCALES, SCALES),
    st.one_of(st.sampled_from([0.5, -1, 1, 2]), st.floats(0.001, 0.999)),
    st.booleans(),
    st.booleans(),
)
def test_any_size_scale_and_threshold(seed, network, size, scale, threshold, rescale, is_noise):
    stock, twin = heads(network)
    cls, preds, kernels, features = scenes.head_outputs(stock, size, 3, seed)
    torch.manual_seed(seed)
    kernels = [0.5 * torch.randn_like(level) if is_noise else level for level in kernels]
    meta = zoo.meta(*size, scale)
    meta['ori_shape'] = [max(side, 1) for side in meta['ori_shape']]
    assert_stock_pixels(stock, twin, (cls, preds, kernels, features), meta, threshold, rescale)


def test_the_generated_masks_each_cover_their_box():
    twin, meta = heads()[1], zoo.meta(320, 320)
    found = zoo.predict(twin, scenes.head_outputs(twin, (320, 320), 9, 0), [meta])[0]
    shares = found.masks.sum((1, 2)) / (found.bboxes[:, 2:] - found.bboxes[:, :2]).prod(1)
    assert 0.6 < shares.median() < 1


def finer(head, features, kernels, priors):
    """Another resolution than the features', and each mask depends on the others."""
    logits = torch.einsum('nc,chw->nhw', kernels[:, :8], features).repeat_interleave(2, 2)
    return logits - logits.mean(0)


def with_value(value):
    def predict(head, features, kernels, priors):
        logits = features[:1].repeat(len(kernels), 1, 1)
        logits[:, 2:4, 3:5] = value
        return logits

    return predict


@pytest.mark.parametrize('threshold', [0, 0.5])
@pytest.mark.parametrize(
    'predict', [finer, *map(with_value, map(float, ('nan', 'inf', '-inf', '-500')))]
)
def test_a_users_own_logits(predict, threshold, monkeypatch):
    for head in heads():
        monkeypatch.setitem(
            vars(head), '_mask_predict_by_feat_single', types.MethodType(predict, head)
        )
    outputs = scenes.head_outputs(heads()[0], (64, 80), 3, 0)
    assert assert_stock_pixels(*heads(), outputs, zoo.meta(64, 80), threshold).any()


def test_autocast_changes_no_pixel():
    twin, meta = heads()[1], zoo.meta(96, 96)
    outputs = scenes.head_outputs(twin, (96, 96), 3, 0)
    with torch.autocast('cpu'):
        ours = masks(twin, outputs, meta)
    assert torch.equal(ours, masks(twin, outputs, meta))
