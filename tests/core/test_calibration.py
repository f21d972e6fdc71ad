"""``postproc.calibration``, and fitting it."""

import numpy as np
import pytest
from bench.scenes import clustered_boxes
from hypothesis import given
from hypothesis import strategies as st

from mmdet_postproc import InputError, OptionError
from mmdet_postproc.core import pipeline
from mmdet_postproc.core.config.traits import HeadTraits
from mmdet_postproc.core.instances import Instances
from mmdet_postproc.core.options import parse
from mmdet_postproc.core.stages.calibration import ScoreMap, parse_score_map
from mmdet_postproc.tuning import calibration
from mmdet_postproc.views.plan import plan_views

HEAD = HeadTraits(has_factor=False, num_classes=3)
POINTS = [(0.05, 0.2), (0.3, 0.9), (0.8, 0.93)]
NMS = dict(type='nms', iou_threshold=0.5)


def run(instances, nms, max_per_img=None, **postproc):
    cfg = dict(nms=nms, max_per_img=max_per_img, postproc=postproc)
    return pipeline.run(instances, parse(cfg, HEAD).stages)


def test_the_map_by_hand():
    scores = [-0.5, 0, 0.1, 0.2, 0.6, 1, 3]
    expected = [-0.5, 0, 0.25, 0.5, 0.75, 1, 3]
    assert ScoreMap([(0.2, 0.5)])(scores).tolist() == expected
    assert ScoreMap([(0, 0.25), (1, 0.75)])([0, 0.5, 2]).tolist() == [0.25, 0.5, 1.75]


@pytest.mark.parametrize(
    'nms', [None, NMS, *(dict(type=name) for name in ('soft_nms', 'matrix_nms', 'wbf'))]
)
def test_it_maps_the_final_scores_and_conf_thr_tests_the_new_ones(nms):
    instances = Instances(*clustered_boxes(400, 0, 3))
    plain = run(instances, nms, voting='paa')
    mapped = run(instances, nms, voting='paa', calibration=POINTS)
    assert np.array_equal(mapped.indices, plain.indices)
    assert np.array_equal(mapped.boxes, plain.boxes)
    assert np.array_equal(mapped.scores, ScoreMap(POINTS)(plain.scores))
    # Thresholds that equal a score, and that miss one by the last bit.
    for toward in (0, 1):
        thresholds = np.float32([mapped.scores[mapped.labels == c][3] for c in range(3)])
        thresholds = np.nextafter(thresholds, np.float32(1)) if toward else thresholds
        cut = run(instances, nms, 11, calibration=POINTS, conf_thr=thresholds.tolist())
        assert np.array_equal(
            cut.indices, mapped.indices[mapped.scores >= thresholds[mapped.labels]][:11]
        )


@pytest.mark.parametrize('tta_cfg', [None, dict(nms=NMS), dict(nms=dict(type='wbf'))])
def test_views_are_mapped_once(tta_cfg):
    plan = plan_views((dict(nms=NMS, postproc=dict(calibration=POINTS)), tta_cfg), HEAD)
    assert plan.per_view.calibration is None
    assert plan.merged.calibration.score_map([0.3]) == np.float32(0.9)


@pytest.mark.parametrize(
    'points, message',
    [
        ((0.2, 0.5), 'list of points'),
        (dict(a=1), 'list of points'),
        ([(0.2, 1.5)], 'from 0 to 1'),
        ([(0.2, 0.5), (0.3, 0.5)], 'must rise'),
        ([(0.3, 0.6), (0.2, 0.5)], 'must rise'),
        ([(0.2, 0.5), (0.2, 0.6)], 'must rise'),
        ([(0.2, 1)], 'must rise'),
    ],
)
def test_a_map_that_could_change_a_ranking_is_refused(points, message):
    with pytest.raises(OptionError, match=f'calibration=.*{message}'):
        parse(dict(postproc=dict(calibration=points)), HEAD)


@pytest.mark.one_stack
@pytest.mark.parametrize(
    'truth', [np.sqrt, lambda s: s**4, lambda s: np.clip(3 * s - 0.3, 0.02, 0.8)]
)
@pytest.mark.parametrize('count, gap', [(100, 0.08), (20_000, 0.02)])
def test_the_fit_recovers_the_true_precision(truth, count, gap):
    rng = np.random.default_rng(0)
    scores, unseen = rng.random(count) ** 2, rng.random(5000) ** 2
    points = calibration.fit(scores, rng.random(count) < truth(scores))
    assert len(points) <= 10
    assert np.abs(ScoreMap(points)(unseen) - truth(unseen)).mean() < gap


@pytest.mark.one_stack
@given(
    st.lists(st.tuples(st.floats(0, 1), st.booleans(), st.sampled_from([0, 1, 1e5])), min_size=1)
)
def test_any_data_gives_a_valid_map_that_keeps_scores_apart(rows):
    points = calibration.fit(*zip(*rows))
    score_map = parse_score_map('calibration', points) or ScoreMap([])
    mapped = score_map(np.linspace(0, 1, 200_001, dtype=np.float32))
    assert (np.diff(mapped) > 0).all()
    assert 0 == mapped[0] < mapped[-1] <= 1


def test_weights_count_as_repeats():
    rng = np.random.default_rng(0)
    scores, is_correct, weights = rng.random(50), rng.random(50) < 0.3, rng.integers(0, 4, 50)
    repeated = calibration.fit(scores.repeat(weights), is_correct.repeat(weights))
    np.testing.assert_allclose(calibration.fit(scores, is_correct, weights), repeated, atol=2e-5)
    with pytest.raises(InputError, match='for each detection'):
        calibration.fit(scores, is_correct[1:])


def test_reliability_by_hand():
    bins = calibration.reliability([0.1, 0.3, 1.0], [False, True, True], [1, 1, 2], bins=3)
    np.testing.assert_allclose(bins, [[0.2, np.nan, 1], [0.5, np.nan, 1], [2, 0, 2]])
    assert bins.error == pytest.approx(0.15)
    assert calibration.reliability([], []).error == 0
