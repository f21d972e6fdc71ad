"""What a search promises for new images: its choice, its precision and its scores."""

import numpy as np
import pytest
from made_up import START, by_chance, counts, generated, image, merit, square, trials_of

from mmdet_postproc import OptionError
from mmdet_postproc.runtime.common import OBJECT
from mmdet_postproc.tuning import Plan, calibration, search
from mmdet_postproc.tuning.report.summary import summary
from mmdet_postproc.tuning.score.objectives import F1, LRP, MeanAP, precision, recall
from mmdet_postproc.tuning.score.precision_target import MARGIN, design_effect
from mmdet_postproc.tuning.score.trials import changed
from mmdet_postproc.tuning.search import folds

pytestmark = pytest.mark.one_stack
PRECISE = dict(objective='recall-at-precision', nms_iou=[0.5], precision=0.8)


@pytest.fixture(autouse=True)
def fewer_resamples(monkeypatch):
    monkeypatch.setattr(folds, 'RESAMPLES', 50)


def words(result):
    return ' '.join(summary(result).split())


def test_a_step_that_only_fits_better_is_not_written():
    """All classes are alike, so whatever tells them apart is noise."""
    result = search(trials_of(by_chance(40, 0, [1] * 8), 'abcdefgh'), Plan(min_objects=1))
    own = result.step('own')
    assert own.fitted > result.chosen.fitted + 0.01
    assert own.held_out < result.chosen.held_out
    assert result.chosen.held_out > max(step.held_out for step in result.steps) - 0.005


def test_the_gain_is_over_the_usual_threshold_or_the_users_own():
    images = by_chance(60, 0, (3, 3))
    for own, conf_thr in ((None, 0.3), (0.1, 0.1), ({0: 0.1}, [0.1, 0.3])):
        trials = trials_of(images, start=changed(START, conf_thr=own))
        result = search(trials, Plan(nms_iou=[0.5]))
        usual = merit(trials, F1(), changed(START, conf_thr=conf_thr))
        assert result.gain == pytest.approx(result.chosen.held_out - usual)
        assert f'against {usual:.4f}' in words(result)


def test_where_nothing_beats_the_usual_threshold_that_is_written():
    found = [(square(0), 0, 0.9), (square(1), 0, 0.1)]
    result = search(trials_of([image(found, [(square(0), 0, OBJECT)])] * 5))
    assert result.test_cfg == changed(START, conf_thr=0.3)
    assert (result.gain, result.interval) == (0, (0, 0))


@pytest.mark.parametrize(('name', 'objective'), [('f1', F1()), ('lrp', LRP())])
def test_sharing_data_beats_one_threshold_and_thresholds_of_their_own(name, objective):
    """Half of the classes have many objects that no box finds, and so want lower thresholds."""
    kinds, names = dict(powers=[1] * 12, unseen=[0, 2] * 6), 'abcdefghijkl'
    new, scores = trials_of(by_chance(400, 99, **kinds), names), []
    for seed in range(4):
        plan = Plan(name, nms_iou=[0.5], min_objects=1, folds=2)
        result = search(trials_of(by_chance(40, seed, **kinds), names), plan)
        steps = map(result.step, ('per-class', 'single', 'own'))
        scores.append([merit(new, objective, step.test_cfg) for step in steps])
    shared, *others = np.mean(scores, 0)
    assert shared > max(others) + 0.002


def test_a_precision_target_holds_on_new_images_and_only_by_its_margin():
    met = []
    for seed in range(20):
        result = search(trials_of(by_chance(60, seed)), Plan(**PRECISE))
        new = trials_of(by_chance(60, 100 + seed))
        steps = result.chosen, result.step('no-margin')
        met.append([precision(counts(new, step.test_cfg).sum(0)) >= 0.8 for step in steps])
        assert result.precision_targets[0].is_met
        assert all(0 <= step.held_out <= 1 for step in result.steps)
    assert np.mean(met, 0)[0] >= 0.85 > np.mean(met, 0)[1]
    assert f'costs {steps[1].held_out - steps[0].held_out:.3f} of recall' in words(result)


def test_each_class_is_held_to_its_own_target():
    """Class b is overconfident, and c is too rare to promise anything."""
    rare = image([(square(0), 2, 0.99)], [(square(0), 2, OBJECT)])
    trials = trials_of([*by_chance(300, 2, (0.3, 2)), rare], 'abc')
    new = trials_of(by_chance(1000, 1, (0.3, 2)), 'abc')
    together = counts(new, search(trials, Plan(**PRECISE, refine='single')).test_cfg)
    assert precision(together)[1] < 0.8

    result = search(trials, Plan(**PRECISE, each_class=dict(a=0.9)))
    each = counts(new, result.test_cfg)
    assert (precision(each)[:2] >= (0.9, 0.8)).all()
    assert (recall(each)[:2] > 0.2).all()
    assert [promise.is_met for promise in result.precision_targets] == [True, True, False]
    assert 'Cannot confirm a precision of 0.8 for c' in words(result)
    with pytest.raises(OptionError, match='not in class_names'):
        search(trials, Plan(**PRECISE, each_class=dict(d=0.9)))


def test_too_little_data_for_a_promise_is_said():
    found = [(square(0), 0, 0.9), (square(1), 0, 0.5)]
    result = search(trials_of([image(found, [(square(0), 0, OBJECT)])] * 5), Plan(**PRECISE))
    assert result.precision_targets[0].lower_bound == pytest.approx(5 / (5 + MARGIN**2))
    assert result.chosen.held_out_pooled['precision'] == 1
    assert 'Cannot confirm a precision of 0.8' in words(result)


def test_boxes_that_fail_together_count_as_one():
    def scene(is_right):
        boxes = [(square(place), 0, 0.9) for place in range(6)]
        return image(boxes, [(box, 0, OBJECT) for box, *_ in boxes * is_right])

    trials = trials_of([scene(index % 4 > 0) for index in range(20)])
    assert design_effect(trials.outcome(START), 0.5) == pytest.approx(6)


def test_map_gives_scores_that_mean_something_and_an_operating_point_on_top():
    trials, new = (trials_of(generated(100, seed=seed), 'abc') for seed in (0, 1))
    result = search(trials, Plan('map', nms_iou=[0.5], folds=2, operating_point='lrp'))
    tuned, point = result.test_cfg, result.operating_point.test_cfg
    bare = merit(new, MeanAP(), changed(tuned, calibration=None))
    assert merit(new, MeanAP(), tuned) == pytest.approx(bare, abs=1e-4)
    assert bare > merit(new, MeanAP(), START)

    before, after = (merit(new, F1(), changed(each, conf_thr=0.3)) for each in (START, tuned))
    assert after > before
    evaluated = new.outcome(changed(tuned, conf_thr=0.05)).evaluated()
    error = calibration.reliability(evaluated.scores, evaluated.ious > 0).error
    assert max(error, result.calibration.after.error) < result.calibration.before.error / 2

    assert changed(point, conf_thr=None, max_per_class=None, class_names=None) == tuned
    assert merit(new, LRP(), point) > merit(new, LRP(), changed(START, conf_thr=0.3))


def test_map_does_not_sink_a_class_that_few_boxes_agree_on():
    """Consensus would rank class a perfectly, but put class b's lone boxes among a's ghosts."""
    ghosts = [(square(place), 0, 0.25) for place in range(2, 12)]
    found = [*[(square(0), 0, 0.5)] * 9, (square(12), 0, 0.55), (square(1), 1, 0.45), *ghosts]
    found += [(square(place), 0, 0.2) for place in range(13, 20)] * 9
    trials = trials_of([image(found, [(square(0), 0, OBJECT), (square(1), 1, OBJECT)])] * 10)
    result = search(trials, Plan('map', nms_iou=[0.5], folds=2))
    before, after = (
        merit(trials, F1(), changed(s, conf_thr=0.3)) for s in (START, result.test_cfg)
    )
    assert after >= before


@pytest.mark.parametrize('start', [START, changed(START, calibration=[(0.5, 0.2)])])
def test_calibrating_thresholds_keeps_their_detections(start):
    trials = trials_of(by_chance(100, 0, (0.5, 3)), start=start)
    result = search(trials, Plan(nms_iou=[0.5], calibrate=True))
    assert result.test_cfg['postproc']['conf_thr'] != result.best.test_cfg['postproc']['conf_thr']
    assert np.array_equal(result.chosen.counts, result.best.counts)
    assert result.calibration.after.error < result.calibration.before.error
