"""Whatever a user's head does, the result is right or the error names the cause."""

import mmdet.models
import numpy as np
import pytest
import reference
import torch
from bench import zoo
from hypothesis import given, settings
from hypothesis import strategies as st
from mmdet.models import FCOSHead
from toy import BATCH_HOOK, METAS, SINGLE_HOOK, assert_identical, fcos, results, scene

from mmdet_postproc import InputError, PostProcMixin
from mmdet_postproc.heads.processor import PostProcessor

SMALL = dict(in_channels=32, feat_channels=32, stacked_convs=1, num_classes=3)


def shifting(bases, module):
    """A base class that moves every box by 5 and takes one class for each prior."""

    def postproc_decode(self, picks):
        return super(kind, self).postproc_decode(picks) + 5

    body = dict(postproc_decode=postproc_decode, postproc_defaults=dict(multi_label=False))
    kind = type('Shifting', bases, dict(body, __module__=module))
    return kind


@settings(max_examples=60)
@given(
    st.sampled_from(['FCOSHead', 'GFLHead', 'YOLOXHead', 'PAAHead']),
    st.sampled_from(['object', 'stock', 'mixin']),
    st.sampled_from(['mine', 'mmdet.models.dense_heads.mine']),
    st.sampled_from([None, BATCH_HOOK, SINGLE_HOOK, '_bbox_post_process']),
    st.permutations(range(3)),
)
def test_any_order_of_the_bases(name, parent, module, hook, order):
    stock, calls = getattr(mmdet.models, name), []
    parent = dict(object=object, stock=stock, mixin=PostProcMixin)[parent]
    bases = [(stock, shifting((parent,), module), PostProcMixin)[index] for index in order]

    def passing(self, *args, **kwargs):
        calls.append(hook)
        return getattr(super(kind, self), hook)(*args, **kwargs)

    kind = type('Mixed', tuple(b for b in bases if b is not parent), {hook or 'spare': passing})
    cfg = dict(nms=None, postproc=dict(voting=None))
    head = zoo.build(name, kind, cfg, **SMALL)
    # This decodes in torch too, whose exp may differ from the kernel's in the last bit.
    body = dict(postproc_decode=lambda self, picks: PostProcMixin.postproc_decode(self, picks))
    cfg = dict(cfg, postproc=dict(voting=None, multi_label=False))
    twin = zoo.build(name, type('Unshifted', (stock, PostProcMixin), body), cfg, **SMALL)
    head.test_cfg.min_bbox_size = twin.test_cfg.min_bbox_size = -1
    outputs = scene(twin)
    expected = [result._replace(boxes=result.boxes + 5) for result in results(twin, outputs)]
    assert_identical(results(head, outputs), expected)
    assert bool(calls) == bool(hook)


MISSHAPEN = {
    'fewer rows': lambda boxes: boxes[:-1],
    'more rows': lambda boxes: torch.cat((boxes, boxes)),
    'no rows': lambda boxes: boxes[:0],
    'three columns': lambda boxes: boxes[:, :3],
    'flat': torch.flatten,
    'a batch': lambda boxes: boxes[None],
    'an array': torch.Tensor.numpy,
    'nothing': lambda boxes: None,
    'too few factors': lambda boxes: (boxes, boxes[1:, 0]),
    'factors in a column': lambda boxes: (boxes, boxes[:, :1]),
    'three parts': lambda boxes: (boxes, boxes[:, 0], None),
}


@settings(max_examples=80)
@given(
    st.sampled_from(sorted(MISSHAPEN)),
    st.sampled_from([None, dict(type='nms', iou_threshold=0.5), dict(type='wbf')]),
    st.sampled_from([-1, 0]),
    st.sampled_from(['cls', 'fused']),
)
def test_decoding_of_the_wrong_shape_names_the_hook(fault, nms, min_bbox_size, topk_on):
    def postproc_decode(self, picks):
        return MISSHAPEN[fault](super(kind, self).postproc_decode(picks))

    kind = type('Mine', (FCOSHead, PostProcMixin), dict(postproc_decode=postproc_decode))
    head = fcos(kind, nms=nms, min_bbox_size=min_bbox_size, postproc=dict(topk_on=topk_on))
    with pytest.raises(InputError, match=r'Mine\.postproc_decode must be a tensor of the shape'):
        results(head, scene(head))


@pytest.mark.parametrize('field', ['bboxes', 'scores', 'labels', 'score_factors'])
@pytest.mark.parametrize('fault', [lambda values: values[:-1], lambda values: values[..., None]])
def test_candidates_of_the_wrong_shape_name_the_hook(field, fault):
    def finish(self, *args, **kwargs):
        if zoo.MMDET2:
            args, at = list(args), dict(scores=0, labels=1, bboxes=2, score_factors=7)[field]
            args[at] = list(map(fault, args[at]))
        else:
            kwargs['results'].set_field(fault(kwargs['results'].get(field)), field)
        return PostProcMixin._bbox_post_process(self, *args, **kwargs)

    head = fcos(type('Mine', (FCOSHead, PostProcMixin), dict(_bbox_post_process=finish)))
    with pytest.raises(InputError, match=r'Mine\._bbox_post_process must be a tensor of the shape'):
        results(head, scene(head))


@pytest.mark.filterwarnings('ignore::RuntimeWarning')
@settings(max_examples=80)
@given(
    st.integers(0, 99),
    st.sampled_from([-0.01, -3.0, 0.0, 1.5, 1e30, np.inf, -np.inf, np.nan]),
    st.sampled_from(['product', 'sqrt', 'none']),
    st.tuples(*[st.sampled_from(['cls', 'fused'])] * 2),
    st.sampled_from([5, 200, -1]),
)
def test_activated_values_outside_the_unit_range(seed, stray, fusion, kinds, nms_pre):
    kind = type('Mine', (FCOSHead, PostProcMixin), dict(postproc_activation='none'))
    postproc = dict(fusion=fusion, threshold_on=kinds[0], topk_on=kinds[1])
    head = fcos(kind, nms=None, nms_pre=nms_pre, max_per_img=-1, postproc=postproc)
    torch.manual_seed(seed)
    cls, preds, factor = (torch.rand(1, channels, 20, 20) for channels in (3, 4, 1))
    for values in (cls, factor):
        values[torch.rand(values.shape) < 0.02] = stray
    (found,) = zoo.predict(head, ([cls], [preds + 1], [factor]), METAS[:1])

    options = PostProcessor(head).options()

    def fused(scores, factors):
        return options.stages.fusion.fuse(scores, factors)

    _, priors, labels = np.transpose(
        reference.select([cls[0]], [factor[0]], 3, options.selection, fused, True)
    )
    expected = fused(cls.view(3, -1).numpy()[labels, priors], factor.view(-1).numpy()[priors])
    expected = np.sort(expected[np.isfinite(expected)])[::-1]
    np.testing.assert_allclose(zoo.unpack(found).scores, expected, rtol=1e-6)
