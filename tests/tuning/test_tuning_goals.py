"""The goals that a user can state, and what the figures and the written config then hold."""

import numpy as np
import pytest
from made_up import START, by_chance, counts, generated, image, merit, square, trials_of

from mmdet_postproc import OptionError
from mmdet_postproc.core.config.traits import HeadTraits
from mmdet_postproc.core.geometry import Geometry
from mmdet_postproc.runtime.common import OBJECT
from mmdet_postproc.tuning import Plan, Trials, search
from mmdet_postproc.tuning.report.summary import summary
from mmdet_postproc.tuning.score.objectives import F1, MeanAP, precision, recall
from mmdet_postproc.tuning.score.trials import changed
from mmdet_postproc.tuning.search import folds
from mmdet_postproc.tuning.search.simplify import with_highest_min_score, without_defaults

pytestmark = pytest.mark.one_stack


@pytest.fixture(autouse=True)
def fewer_resamples(monkeypatch):
    monkeypatch.setattr(folds, 'RESAMPLES', 50)


def test_f_beta_by_hand():
    """3 of 4 detections are right, and find half of the 6 objects."""
    own = np.array([[3, 1, 0, 6]], float)
    assert F1(2).merit(own) == pytest.approx(5 * 0.75 * 0.5 / (4 * 0.75 + 0.5))


@pytest.mark.parametrize('objective', ['f1', 'map'])
def test_beta_trades_precision_for_recall(objective):
    seen, new = (trials_of(by_chance(150, seed)) for seed in (0, 1))
    betas, settings = (0.5, 1, 2), []
    for beta in betas:
        result = search(seen, Plan(objective, nms_iou=[0.5], folds=2, beta=beta))
        choice = result.operating_point or result
        settings.append(choice.test_cfg)
        assert choice.chosen.fitted == pytest.approx(merit(seen, F1(beta), choice.test_cfg))
        assert f'F{beta:g} ' in summary(result)
    assert (np.diff([recall(counts(new, each).sum(0)) for each in settings]) > 0.03).all()
    for index, beta in enumerate(betas):
        assert np.argmax([merit(new, F1(beta), each) for each in settings]) == index


def test_thresholds_by_class_follow_beta():
    trials = trials_of(by_chance(300, 0))
    result = search(trials, Plan(nms_iou=[0.5], beta=3))
    assert result.step('per-class').fitted == pytest.approx(result.step('own').fitted, abs=0.005)


@pytest.mark.parametrize('options', [{}, dict(beta=2), dict(objective='map'), dict(calibrate=True)])
def test_a_floor_holds_only_the_named_class(options):
    seen, new = trials_of(by_chance(300, 0)), trials_of(by_chance(1000, 1))
    plans = (
        Plan(nms_iou=[0.5], folds=2, each_class=own, **options) for own in (None, dict(a=0.85))
    )
    results = [search(seen, plan) for plan in plans]
    free, held = (result.operating_point or result for result in results)
    before, after = counts(new, free.test_cfg), counts(new, held.test_cfg)
    assert precision(before)[0] < 0.8
    assert 0.85 <= precision(after)[0] < 0.92
    assert after[1].tolist() == before[1].tolist()
    assert [(each.class_name, each.is_met) for each in held.precision_targets] == [('a', True)]
    assert 'at least 0.85 for a' in ' '.join(summary(results[1]).split())


def test_a_floor_that_is_met_changes_nothing_and_one_out_of_reach_is_said():
    trials = trials_of(by_chance(60, 0))
    free, low, high = (
        search(trials, Plan(nms_iou=[0.5], each_class=own))
        for own in (None, dict(a=0.3), dict(a=0.999))
    )
    assert low.test_cfg == free.test_cfg
    assert 'Cannot confirm a precision of 0.999 for a' in ' '.join(summary(high).split())


@pytest.mark.parametrize(
    'options, message',
    [
        (dict(objective='lrp', beta=2), "'lrp' does not use it"),
        (dict(objective='map', operating_point='lrp', beta=2), "'lrp' does not use it"),
        (dict(beta=0), 'from 0.01 to 100'),
        (dict(each_class=True), 'name the classes'),
        (dict(each_class=dict(a=0.8), precision=0.9), 'does not use it'),
    ],
)
def test_goals_that_do_not_go_together(options, message):
    with pytest.raises(OptionError, match=message):
        Plan(**options)


@pytest.mark.parametrize('objective, images', [('f1', 8), ('f1', 40), ('map', 8)])
def test_the_interval_covers_the_gain_on_new_images(objective, images):
    new, covered, widths = trials_of(generated(1000, seed=99), 'abc'), [], []
    plan = Plan(objective, nms_iou=[0.5], calibrate=False, refine='per-class')
    for seed in range(20 if objective == 'map' else 60):
        result = search(trials_of(generated(images, seed=seed), 'abc'), plan)
        before, after = (
            merit(new, result.objective, step.test_cfg) for step in (result.baseline, result.chosen)
        )
        low, high = result.interval
        assert low <= result.gain <= high
        covered.append(low <= after - before <= high)
        widths.append((high - low, abs(result.gain - (after - before))))
    assert np.mean(covered) >= 0.85
    width, error = np.mean(widths, 0)
    assert width < 12 * error


def test_folds_that_score_on_different_scales_pool_to_the_plain_map():
    trials = trials_of(generated(30), 'abc')
    fits = [changed(START, fusion='power', exponents=(power, power)) for power in (1, 2, 0.5, 1)]
    pooled = folds.Folds(trials, 3, 0).held_out(fits, coco=True)
    score = MeanAP().scorer(trials, pooled)(np.ones(30))[0]
    assert score == pytest.approx(merit(trials, MeanAP(), START))


@pytest.mark.parametrize('objective', ['f1', 'map', 'recall-at-precision'])
def test_classes_that_are_switched_off_do_not_count(objective):
    images, plan = generated(30, classes=6), Plan(objective, nms_iou=[0.5], folds=2)
    start = changed(START, max_per_class={'default': 0, 0: -1, 2: -1})
    result = search(trials_of(images, 'abcdef', start), plan)
    unlabelled = [each.relabelled(np.array([0, -1, 2, -1, -1, -1])) for each in images]
    assert (
        result.chosen.fitted == search(trials_of(unlabelled, 'abcdef', start), plan).chosen.fitted
    )
    assert result.trials.objects().nonzero()[0].tolist() == [0, 2]
    assert set(np.concatenate([d.labels for d in result.trials.detections(result.test_cfg)])) == {
        0,
        2,
    }
    assert any("never reported: 'b', 'd', 'e', 'f'" in note for note in result.notes)


def test_min_score_rises_until_it_would_cost_an_object():
    found = [(square(0), 0, 0.9), (square(1), 0, 0.004), (square(2), 0, 0.0002)]
    trials = trials_of([image(found, [(square(0), 0, OBJECT), (square(1), 0, OBJECT)])] * 4)
    dealt = folds.Folds(trials, 2, 0)
    fits = dealt.fixed(changed(START, dict(type='soft_nms', min_score=1e-6)))
    assert [fit['nms']['min_score'] for fit in with_highest_min_score(trials, dealt, fits)] == [
        0.003
    ] * 3


def test_keys_that_repeat_the_heads_own_values_are_not_written():
    def kept(trials, **own):
        return without_defaults(trials, changed(START, **own)).get('postproc', {})

    plain, with_factor = trials_of(by_chance(5, 0)), trials_of(generated(5), 'abc')
    assert kept(plain, fusion='power', exponents=(1.0, 0.0), voting='none') == {}
    assert kept(with_factor, fusion='power', exponents=(1.0, 1.0)) == {}
    assert kept(with_factor, fusion='power', exponents=(1.0, 0.0))['exponents'] == (1, 0)
    assert kept(plain, voting='paa', voting_iou=0.01) == dict(voting='paa')
    votes = Trials(plain.store, HeadTraits(voting='paa'), START)
    assert kept(votes, voting='none') == dict(voting='none')


def test_a_sure_but_tiny_gain_makes_no_config_longer():
    """The labels are off by a fifth of a pixel, which decides one object in 40 at one IoU level."""
    found = [(square(place, 90), 0, 0.9) for place in range(200)]
    truth = [([x - 0.2, y, x2 - 0.2, y2], 0, OBJECT) for (x, y, x2, y2), *_ in found[:99]]
    truth.append(([9900 - 2.4, 0, 9990 - 2.4, 90], 0, OBJECT))
    scene = image(found[:100], truth)
    scene = scene._replace(candidates=scene.candidates.with_geometry(Geometry((2e4, 99))))
    scene.candidates.scores[-1] = 0.8
    result = search(trials_of([scene] * 6), Plan('map', nms_iou=[0.5], folds=2, calibrate=False))
    assert 0 < result.step('corrected').held_out - result.baseline.held_out <= 0.001
    assert result.kept_start
