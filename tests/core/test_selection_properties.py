"""Both scans against the slow reference, and so against each other."""

import numpy as np
import pytest
import reference
import torch
from bench.stand_in import OnDevice, counting
from hypothesis import given, settings
from hypothesis import strategies as st

from mmdet_postproc.core import select
from mmdet_postproc.core.config.traits import UNLIMITED
from mmdet_postproc.core.options import Selection
from mmdet_postproc.core.select import Field, Outputs, device, trim
from mmdet_postproc.core.select.host import scan_on_host
from mmdet_postproc.core.select.rule import scan_rule
from mmdet_postproc.core.stages.fusion import Fusion

kinds = st.sampled_from(['cls', 'fused'])
selections = st.builds(
    Selection,
    score_thr=st.sampled_from([-1.0, -0.25, 0.0, 0.001, 0.05, 0.25, 0.5, 0.9, 1.0]),
    inclusive=st.booleans(),
    threshold_on=kinds,
    factor_thr=st.sampled_from([None, None, 0.2, 0.5]),
    nms_pre=st.sampled_from([0, 1, 3, 20, 150, UNLIMITED]),
    topk_on=kinds,
    topk_scope=st.sampled_from(['level', 'image', 'priors']),
    multi_label=st.booleans(),
)
fusions = st.sampled_from(
    [Fusion('power', pair) for pair in [(1.0, 1.0), (0.5, 0.5), (1.0, 0.0), (1.4, 0.6), (0.0, 1.0)]]
    + [Fusion('power', pair) for pair in [(2.0, 0.0), (2.0, 2.0)]]
    + [Fusion('mean', None, lambda scores, factors: (scores + factors) / 2)]
)
VALUES = {
    'normal': lambda shape: torch.randn(shape) * 2 - 1,
    'ties': lambda shape: torch.randint(-2, 3, shape).float(),
    'flat': torch.zeros,
    'saturated': lambda shape: torch.randn(shape) * 12,
    'extreme': lambda shape: torch.tensor([np.nan, np.inf, -np.inf, -200, 0, 1, 1, 2, 2, 2, 3, 3])[
        torch.randint(12, shape)
    ],
}
#: From logits to scores that a head calls activated, although they are outside 0..1.
OUT_OF_RANGE = {
    'raw': lambda logits: logits,
    'negative': lambda logits: -logits.sigmoid(),
    'large': lambda logits: logits.sigmoid() * 5,
    'a few': lambda logits: logits.sigmoid().masked_fill(torch.rand(logits.shape) < 0.02, -0.01),
}


@st.composite
def batches(draw):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    classes, anchors = draw(st.sampled_from([(1, 1), (3, 2), (5, 1), (70, 1)]))
    sizes = [(2, 3), (1, 1)] if classes == 70 else [(11, 13), (3, 2)]
    values, activated = VALUES[draw(st.sampled_from(list(VALUES)))], draw(st.booleans())
    dtype = draw(st.sampled_from([torch.float32, torch.float16, torch.bfloat16, torch.float64]))
    out_of_range = draw(st.sampled_from([None, *OUT_OF_RANGE.values()]))
    layout = draw(st.sampled_from([torch.contiguous_format, torch.channels_last, 'sliced']))

    def make(channels):
        maps = [values((2, anchors * channels, h, w + 1)) for h, w in sizes]
        if activated:
            maps = [
                out_of_range(m) if out_of_range and draw(st.booleans()) else m.sigmoid()
                for m in maps
            ]
        maps = [m.to(dtype)[..., 1:] for m in maps]
        return maps if layout == 'sliced' else [m.contiguous(memory_format=layout) for m in maps]

    activation = 'none' if activated else 'sigmoid'
    if draw(st.booleans()):
        return Outputs(Field(make(classes)), Field(make(4)), Field(make(1)), classes, activation)
    packed = make(5 + classes)
    cls, preds, factor = (Field(packed, s) for s in (slice(5, None), slice(4), slice(4, 5)))
    return Outputs(cls, preds, factor, 5 + classes, activation)


def scanned(scan, outputs, selection, fusion, constants):
    """Both images' candidates. Small ``constants`` make a device sort, overflow and split."""
    if scan == 'host':
        return list(select.Scanner(outputs, 2).scan(selection, fusion))
    with pytest.MonkeyPatch.context() as patch, counting():
        for name, value in constants.items():
            patch.setattr(device, name, value)
        patch.setattr(select, 'or_on_host', lambda device, on_device, on_host: on_device())
        return list(select.Scanner(outputs.mapped(OnDevice), 2).scan(selection, fusion))


device_constants = st.fixed_dictionaries(
    dict(
        _TOPK_MARGIN=st.sampled_from([1, 3]),
        _MAX_HOST_SURPLUS=st.sampled_from([0, 0, 20]),
        _CAPACITY_PER_PRIOR=st.sampled_from([1, 4]),
        _CAPACITY_PER_IMAGE=st.sampled_from([0, 8192]),
        _MAX_PAIRS=st.sampled_from([2**25, 2**25, 2**25, 100]),
    )
)


@pytest.mark.filterwarnings('ignore::RuntimeWarning')
@pytest.mark.parametrize('scan', ['host', 'device'])
@settings(max_examples=400)
@given(batches(), selections, fusions, device_constants)
def test_scan_and_trim_choose_what_the_reference_does(scan, outputs, selection, fusion, constants):
    if scan == 'device' and fusion.exponents == (1.4, 0.6):
        # On the CPU alone, torch's general power rounds equal values differently by position.
        fusion = Fusion('power', (2.0, 1.0))
    cls_maps, pred_maps, factor_maps = outputs.separate_maps()
    classes = cls_maps[0].shape[1] // outputs.anchors(0)
    for image, candidates in enumerate(scanned(scan, outputs, selection, fusion, constants)):
        rows = trim(candidates, selection, fusion)
        expected = reference.select(
            [level[image] for level in cls_maps],
            [level[image] for level in factor_maps],
            classes,
            selection,
            fusion.fuse,
            outputs.activation == 'none',
        )
        assert list(map(tuple, candidates.places[rows].tolist())) == expected
        preds = [m[image].float().permute(1, 2, 0).reshape(-1, 4).numpy() for m in pred_maps]
        for values, (level, prior, _) in zip(candidates.preds[rows], expected):
            assert np.array_equal(values, preds[level][prior], equal_nan=True)


@pytest.mark.parametrize('dtype', [torch.float16, torch.bfloat16])
def test_every_half_precision_value_is_read_exactly(dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype).view(1, 4, 128, 128)
    outputs = Outputs(Field([torch.zeros(1, 1, 128, 128)]), Field([every]), None, 1)
    selection = Selection(0.0, False, 'cls', None, UNLIMITED, 'cls', 'level', True)
    (candidates,) = scan_on_host(outputs, scan_rule(selection, Fusion(), False, False), 1)
    assert np.array_equal(candidates.preds.T, every.float().view(4, -1), equal_nan=True)


@pytest.mark.parametrize('values', ['normal', 'flat', 'saturated'])
def test_the_host_scan_keeps_little_more_than_the_limit(values):
    torch.manual_seed(0)
    outputs = Outputs(
        Field([VALUES[values]((1, 80, 60, 60))]), Field([torch.zeros(1, 4, 60, 60)]), None, 80
    )
    selection = Selection(0.001, False, 'cls', None, 1000, 'cls', 'level', True)
    (candidates,) = scan_on_host(outputs, scan_rule(selection, Fusion(), False, False), 1)
    assert 1000 <= len(candidates.places) < (30_000 if values == 'saturated' else 1100)
