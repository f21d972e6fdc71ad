"""No input makes a kernel read out of bounds or loop forever. Run it under bounds checks too."""

import numba
import numpy as np
import pytest
import torch
from bench.scenes import clustered_boxes
from hypothesis import given, settings
from hypothesis import strategies as st

from mmdet_postproc import InputError
from mmdet_postproc.core import pipeline
from mmdet_postproc.core.config.traits import HeadTraits
from mmdet_postproc.core.instances import Instances
from mmdet_postproc.core.kernels.sorting import kth_largest
from mmdet_postproc.core.options import parse
from mmdet_postproc.core.select import Field, Outputs, Scanner

HEAD = HeadTraits(has_factor=True, num_classes=3)
METHODS = [
    None,
    dict(type='nms', iou_threshold=[0, 0.5, 1], metric='diou', offset=1),
    dict(type='soft_nms', method='gaussian', metric='ios', min_score=0),
    dict(type='matrix_nms', kernel='linear'),
    dict(type='wbf'),
    dict(type='wbf', conf_type='avg'),
]
EXTREME_VALUES = np.float32([np.nan, np.inf, -np.inf, 3e38, -3e38, 1e-44, 0, -1, 7])


def candidates(count=40, seed=0):
    boxes, scores, labels = clustered_boxes(count, seed, 3)
    return Instances(
        boxes, scores, labels, scores.copy(), sizes=boxes[:, :2].copy(), sources=labels % 2
    )


@pytest.mark.parametrize('name', candidates().columns)
@pytest.mark.parametrize(
    'corrupt',
    [
        lambda field: field[:-1],
        lambda field: np.concatenate((field, field)),
        lambda field: field[..., None],
        lambda field: field.astype(np.float64),
        lambda field: field.reshape(len(field), -1)[:, :-1],
    ],
    ids=['fewer rows', 'more rows', 'another axis', 'float64', 'fewer columns'],
)
def test_a_field_that_does_not_fit_is_named(name, corrupt):
    instances = candidates()
    field = corrupt(getattr(instances, name))
    with pytest.raises(InputError) as error:
        pipeline.run(instances.replace(**{name: field}), parse({}, HEAD).stages, weights=[1, 1])
    assert f'{name} {field.shape} {field.dtype}' in str(error.value)


def test_any_other_column_needs_a_row_for_each_box():
    with pytest.raises(InputError, match=r'masks \(39, 2, 2\) bool'):
        pipeline.run(candidates().replace(masks=np.ones((39, 2, 2), bool)), parse({}, HEAD).stages)


@pytest.mark.parametrize('weights', [None, [], [1], [0, 0], [2, -1], [1, np.nan]])
def test_each_source_needs_a_weight(weights):
    with pytest.raises(InputError, match='weight'):
        pipeline.run(candidates(), parse(dict(nms=METHODS[-1]), HEAD).stages, weights=weights)


def test_a_fusion_needs_its_factors():
    with pytest.raises(InputError, match='needs a score factor'):
        pipeline.run(Instances(*clustered_boxes(40, 0, 3)), parse({}, HEAD).stages)


@pytest.mark.filterwarnings('ignore')
@settings(max_examples=200)
@given(
    st.integers(0, 2**16),
    st.sampled_from([1, 17, 300]),
    st.sampled_from([0.02, 0.5, 1]),
    st.sampled_from(METHODS),
    st.sampled_from([{}, dict(consensus=0.5, voting='paa'), dict(fusion='sqrt', max_per_class=4)]),
)
def test_any_values_give_finite_detections_or_an_error(seed, count, fraction, nms, postproc):
    rng, instances = np.random.default_rng(seed), candidates(count, seed)
    for field in (instances.boxes, instances.scores, instances.factors):
        is_extreme = rng.random(field.shape) < fraction * rng.integers(2)
        field[is_extreme] = rng.choice(EXTREME_VALUES[rng.integers(4) :], is_extreme.sum())
    stages = parse(dict(nms=nms, postproc=postproc), HEAD).stages
    try:
        kept = pipeline.run(instances, stages, weights=[1, 2])
    except InputError as error:
        assert 'negative' in str(error)
        return
    assert np.isfinite(kept.boxes).all()
    assert np.isfinite(kept.scores).all()
    assert (np.diff(kept.scores) <= 0).all()
    assert len(set(kept.indices)) == len(kept.indices)


@pytest.mark.one_stack
def test_the_search_for_the_kth_largest_always_ends():
    call = numba.njit(lambda values, k: kth_largest(values, len(values), k))
    assert call(np.float64([3, 1, 2]), 2) == 2
    assert call(np.float64([3, 1, 2]), 4) == call(np.full(9, np.nan), 2) == -np.inf


@pytest.mark.skipif(not numba.config.BOUNDSCHECK, reason='needs NUMBA_BOUNDSCHECK=1')
def test_a_read_by_address_is_checked_too(monkeypatch):
    outputs = Outputs(Field([torch.ones(1, 3, 9, 7)]), Field([torch.ones(1, 4, 9, 7)]), None, 3)
    options = parse({}, HeadTraits(has_factor=False))
    monkeypatch.setattr(Outputs, 'check', lambda *_: None)
    with pytest.raises(IndexError):
        list(Scanner(outputs, images=2).scan(options.selection, options.stages.fusion))
