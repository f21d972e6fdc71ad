"""The search, on stores that no network made."""

import itertools
import os

import numpy as np
import pytest
from bench import tune as bench
from made_up import START, generated, image, merit, square, trials_of

from mmdet_postproc import InputError, OptionError
from mmdet_postproc.core.config.traits import HeadTraits
from mmdet_postproc.runtime.common import ANY_CLASS, CROWD, DIFFICULT, OBJECT
from mmdet_postproc.tuning import Plan, Trials, search, steps
from mmdet_postproc.tuning.collect.shards import (
    BELOW_THRESHOLD,
    BEYOND_TOP_K,
    SELECTED,
    UNSEEN,
    Shards,
)
from mmdet_postproc.tuning.score.coco_rules import CocoRules
from mmdet_postproc.tuning.score.kernels import FP, OBJECTS, TP
from mmdet_postproc.tuning.score.objectives import F1, LRP, MeanAP
from mmdet_postproc.tuning.score.precision_target import RecallAtPrecision
from mmdet_postproc.tuning.score.trials import changed
from mmdet_postproc.tuning.search import methods
from mmdet_postproc.tuning.search.calibrate import calibrated
from mmdet_postproc.tuning.search.folds import Folds
from mmdet_postproc.tuning.search.grid import search_grid
from mmdet_postproc.tuning.search.profiles import profile
from mmdet_postproc.tuning.search.run import expected_passes
from mmdet_postproc.tuning.search.thresholds import refine

pytestmark = pytest.mark.one_stack
SMALL_GRID = dict(conf_thr=(0.1, 0.3, 0.5), nms_iou=(0.4, 0.6))


@pytest.fixture(scope='module')
def trials():
    return trials_of(generated(34), 'abc')


def test_matching_by_hand():
    truth = [
        (square(0), 0, OBJECT),
        (square(1, 80), 0, CROWD),
        (square(2, 80), 0, DIFFICULT),
        (square(3, 80), ANY_CLASS, CROWD),
        (square(4), 1, OBJECT),
    ]
    found = [
        ([0, 0, 10, 8], 0, 0.9),  # right, at IoU 0.8
        (square(0), 0, 0.8),  # a duplicate
        (square(1), 0, 0.7),  # in the crowd
        (square(1), 1, 0.7),  # in another class's crowd
        (square(2, 75), 0, 0.6),  # the difficult object
        (square(2), 0, 0.5),  # only a part of it
        (square(3), 1, 0.4),  # in the region of all classes
    ]
    trials = trials_of([image(found, truth), image([], [])], start=dict(nms=None))
    counts = trials.counts(trials.outcome(trials.start))
    assert counts[:, [TP, FP, OBJECTS]].tolist() == [[1, 2, 1], [0, 1, 1]]
    assert F1().merit(counts) == pytest.approx((2 / 4 + 0) / 2)
    assert LRP().to_score(LRP().merit(counts)) == pytest.approx(((0.2 / 0.5 + 2) / 3 + 1) / 2)
    assert RecallAtPrecision(0.25, margin=0).merit(counts) == 0.5
    assert RecallAtPrecision(0.9, margin=0).merit(counts) == pytest.approx(0.25 - 0.9)


@pytest.mark.parametrize('options', [{}, dict(proposal_nums=(1, 5, 100), iou_thrs=[0.3, 0.5, 0.6])])
def test_map_and_counts_equal_pycocotools(options):
    rng = np.random.default_rng(len(options))
    images = [bench.generated_image(rng, 2, 400, order) for order in rng.permutation(35)]
    for each in images:  # so that equal scores abound
        each.candidates.scores[:] = each.candidates.scores.round(1)
        each.candidates.factors[:] = 1
    start, shards = dict(nms=dict(type='nms', iou_threshold=0.8)), Shards.in_memory(images, 'ab')
    trials = Trials(shards, HeadTraits(), start, CocoRules.of_mmdet(options))
    assert trials.outcome(start).ranks.max() > 100

    oracle = bench.pycocotools_evaluation(trials, start)
    oracle.params.maxDets = list(options.get('proposal_nums', (100, 300, 1000)))
    oracle.params.iouThrs = np.array(options.get('iou_thrs', oracle.params.iouThrs))
    oracle.evaluate()
    oracle.accumulate()
    oracle.summarize()
    assert profile(trials, start)[:2] == pytest.approx(tuple(oracle.stats[:2]), abs=1e-12)

    oracle.params.iouThrs = np.array([0.5])
    oracle.params.maxDets, oracle.params.areaRng = [1000], [[-np.inf, np.inf]]
    oracle.evaluate()
    expected = np.zeros((2, 2))
    for entry in filter(None, oracle.evalImgs):
        right = entry['dtMatches'][0][~entry['dtIgnore'][0]] > 0
        expected[entry['category_id']] += right.sum(), (~right).sum()
    assert np.array_equal(trials.counts(trials.outcome(start))[:, [TP, FP]], expected)


@pytest.mark.parametrize('objective', [MeanAP(), F1(), LRP()], ids=lambda o: o.title)
def test_a_weight_is_that_many_copies_of_an_image(objective):
    images, weights = generated(12), np.random.default_rng(1).integers(4, size=12)
    copies = [each for each, weight in zip(images, weights) for _ in range(weight)]
    once, many = trials_of(images, 'abc'), trials_of(copies, 'abc')
    score = objective.scorer(once, once.outcome(START, objective.coco))
    assert score(weights.astype(float))[0] == pytest.approx(merit(many, objective, START))


@pytest.mark.parametrize(
    'own',
    [
        {},
        dict(max_per_img=4, postproc=dict(max_per_class=2, voting='score')),
        dict(nms=dict(type='soft_nms', iou_thr=0.3, class_agnostic=True)),
        dict(nms=dict(type='wbf'), postproc=dict(conf_thr=[0.9, 0.1, 0.5])),
        dict(nms=dict(type='matrix_nms', max_num=5)),
    ],
)
def test_each_cell_equals_a_run_of_its_own(trials, own):
    trials = Trials(trials.store, HeadTraits(), {**START, **own})
    result = search(trials, Plan('lrp', refine='grid', **SMALL_GRID))
    assert len({cell.score for cell in result.grid.cells}) > 2
    for cell in result.grid.cells:
        assert cell.score == pytest.approx(1 - merit(trials, LRP(), cell.test_cfg))
    assert result.step('grid').fitted == pytest.approx(
        min(cell.score for cell in result.grid.cells)
    )


@pytest.mark.parametrize('scale', [1, 0.01])
def test_the_default_grid_lies_where_the_scores_are(scale):
    images = generated(40)
    for each in images:
        each.candidates.factors[:] *= scale
    result = search(trials_of(images, 'abc'), Plan(nms_iou=[0.5]))
    assert result.grid.edges == []
    assert sum(cell.fields['tp'] > 0 for cell in result.grid.cells) >= 13
    assert result.step('grid').fitted > result.step('single').fitted - 0.02


def test_a_grid_of_the_users_own(trials):
    axis = [value / 100 for value in range(25, 100, 5)]
    plan = Plan(conf_thr=steps(0.25, 0.95, 0.05), nms_iou=steps(0.25, 0.95, 0.05))
    trials, passes = Trials(trials.store, HeadTraits(), START), []
    trials.after_pass = lambda: passes.append(1)
    places = [(c.fields['nms_iou'], c.fields['conf_thr']) for c in search(trials, plan).grid.cells]
    assert places == list(itertools.product(axis, axis))
    assert len(passes) == pytest.approx(expected_passes(trials, plan), rel=0.3)


def test_many_candidates_are_narrowed_as_a_real_run_narrows_them():
    trials = trials_of(generated(4, candidates=5000), 'abc')
    assert trials.base == changed(START, max_candidates=1000)
    setting = changed(trials.base, fusion='power', exponents=(0.5, 1.5), consensus=0.5)
    narrow, whole = (
        trials.outcome(s).scores for s in (setting, changed(setting, max_candidates=None))
    )
    assert np.array_equal(narrow, np.concatenate([d.scores for d in trials.detections(setting)]))
    assert not np.array_equal(narrow, whole)


def test_says_when_the_best_cell_is_on_an_edge(trials):
    inside = search(trials, Plan(conf_thr=(0, 0.3, 0.9), nms_iou=[0.5]))
    assert inside.grid.edges == []
    outside = search(trials, Plan(conf_thr=(0.01, 0.02), nms_iou=[0.5]))
    assert any('edge of the grid (conf_thr=0.0' in note for note in outside.notes)


@pytest.mark.parametrize(('name', 'objective'), [('f1', F1()), ('lrp', LRP())])
def test_no_threshold_beats_the_refined_ones(name, objective):
    images = generated(8, classes=2)
    for each in images:
        each.candidates.scores[:] = each.candidates.scores.round(2)
        each.candidates.factors[:] = 1
    trials = trials_of(images)
    found = {s.name: s for s in search(trials, Plan(name, min_objects=1, nms_iou=[0.5])).steps}
    runs = [trials.outcome(changed(START, conf_thr=value / 100)) for value in range(101)]
    counts = np.array([trials.counts(outcome) for outcome in runs])
    single, per_class = objective.merit(counts).max(), objective.of_class(counts).max(0).mean()
    assert per_class > single
    assert found['single'].fitted == pytest.approx(objective.to_score(single))
    assert found['own'].fitted == pytest.approx(objective.to_score(per_class))


def test_a_threshold_separates_neighbouring_floats():
    low = np.float32(0.61234)
    found = [(square(0), 0, np.nextafter(low, np.float32(1))), (square(1), 0, low)]
    result = search(trials_of([image(found, [(square(0), 0, OBJECT)])] * 5))
    assert result.best.fitted == result.best.held_out == 1


def test_only_a_common_class_fits_its_own_threshold():
    def scene(label, right, wrong):
        found = [(square(0), label, right), (square(1), label, wrong)]
        return image(found, [(square(0), label, OBJECT)])

    images = [scene(0, 0.9, 0.7)] * 25 + [scene(1, 0.4, 0.2)] * 25 + [scene(2, 0.6, 0.1)] * 3
    trials = trials_of(images, 'abc')
    result = search(trials)
    first, second, rare = result.test_cfg['postproc']['conf_thr']
    assert 0.7 < first <= 0.9
    assert 0.2 < second <= 0.4
    assert rare == result.step('per-class').test_cfg['postproc']['conf_thr'][2]
    assert result.test_cfg['postproc']['class_names'] == ['a', 'b', 'c']
    assert search(trials, Plan(min_objects=2)).best.fitted == 1


def test_a_cap_is_found_where_no_threshold_helps():
    def scene(score):
        return image(
            [(square(0), 0, score), (square(1), 0, score - 0.05)], [(square(0), 0, OBJECT)]
        )

    result = search(trials_of([scene(score) for score in np.linspace(0.3, 0.9, 30)]))
    assert result.test_cfg['postproc']['max_per_class'] == [1, -1]
    assert result.best.fitted == 1


@pytest.mark.parametrize('name', ['f1', 'map'])
def test_a_fold_has_no_say_in_its_own_setting(name):
    def fits(images):
        trials, axis = trials_of(images, 'abc'), None if name == 'map' else (0.1, 0.3)
        plan, folds = Plan(name, axis, nms_iou=[0.5], folds=2), Folds(trials, 2, 0)
        if name == 'map':
            found = methods.search_methods(trials, MeanAP(), plan, folds)[1]['refined']
        else:
            cells = search_grid(trials, F1(), plan, folds)[1]
            found = refine(trials, F1(), plan, folds, cells)['caps']
        return folds.of_image, calibrated(trials, folds, found)

    images = generated(16)
    fold_of, before = fits(images)
    others = generated(16, seed=1)
    mixed = [new if fold == 0 else old for old, new, fold in zip(images, others, fold_of)]
    _, after = fits(mixed)
    assert after[0] == before[0]
    assert after[1] != before[1]


def test_the_interval_holds_the_gain_and_narrows_with_more_images(trials):
    few, many = search(trials), search(trials_of(generated(400), 'abc'))
    assert 0 < many.interval[0] < many.gain < many.interval[1]
    assert np.ptp(many.interval) < np.ptp(few.interval) / 2
    assert search(trials).interval == few.interval


def test_no_detections_at_all():
    trials = trials_of([image([], [(square(0), 0, OBJECT)], [UNSEEN])] * 5)
    for name in ('f1', 'map', 'lrp', 'recall-at-precision'):
        result = search(trials, Plan(name))
        assert result.gain == 0
        assert result.after.losses['no_box'] == 5


def test_the_map_search_finds_consensus_where_only_agreement_tells():
    """Lone ghosts score above and below the object, on which three boxes agree."""
    found = [(square(1), 0, 0.9), *[(square(0), 0, 0.5)] * 3, (square(2), 0, 0.4)]
    trials = trials_of([image(found, [(square(0), 0, OBJECT)])] * 5)
    result = search(trials, Plan('map', nms_iou=[0.5], folds=2))
    assert (result.before.mean_ap, result.after.mean_ap) == pytest.approx((0.5, 1))
    assert result.test_cfg['postproc']['consensus'] == 0.75  # the least that puts the object first


def test_each_cell_of_the_map_search_equals_a_run_of_its_own(trials):
    for cell in search(trials, Plan('map', nms_iou=[0.5], folds=2)).grid.cells:
        assert cell.score == merit(trials, MeanAP(), cell.test_cfg)


def test_the_map_search_is_the_same_however_much_runs_at_once(trials, monkeypatch):
    def searched(cores, detections):
        monkeypatch.setattr(os, 'cpu_count', lambda: cores)
        monkeypatch.setattr(methods, '_DETECTIONS_AT_ONCE', detections)
        result = search(trials, Plan('map', nms_iou=[0.5], folds=2))
        return [step[:5] for step in result.steps], [
            (cell.test_cfg, cell.score) for cell in result.grid.cells
        ]

    assert searched(1, 1) == searched(4, 10**7)


def test_a_large_split_is_searched_on_a_part_and_scored_on_all(trials, monkeypatch):
    monkeypatch.setattr(methods, '_ENOUGH_IMAGES', 15)
    monkeypatch.setattr(methods, '_ENOUGH_OBJECTS', 10)
    result = search(trials, Plan('map', nms_iou=[0.5], folds=2))
    assert 5 < result.grid.images < 25
    assert result.step('grid').fitted == merit(trials, MeanAP(), result.step('grid').test_cfg)
    assert result.gain > 0


def test_the_map_search_leaves_a_fusion_that_selects(trials):
    fused = Trials(trials.store, HeadTraits(threshold_on='fused'), START)
    for each, fusions in ((trials, {'power'}), (fused, {None})):
        result = search(each, Plan('map', nms_iou=[0.5], folds=2, calibrate=False))
        cells = result.grid.cells
        assert {cell.test_cfg['postproc'].get('fusion') for cell in cells} == fusions
        assert {cell.fields['voting'] for cell in cells} == {'none', 'score', 'paa'}
        assert result.step('refined').fitted == max(cell.score for cell in cells)
        assert result.after.mean_ap == pytest.approx(result.chosen.fitted)
    for setting in (changed(START, fusion='sqrt'), {**START, 'score_thr': 0.01}):
        with pytest.raises(OptionError, match='differs from the stored run'):
            fused.outcome(setting)


def test_each_stage_loses_its_object():
    shifted = [502, 0, 512, 10]
    boxes = [*map(square, range(3)), square(3, 2), square(5), shifted, square(6), square(7)]
    found = [
        (square(3, 2), 0, 0.9),  # too small
        (square(5), 0, 0.9),
        (shifted, 0, 0.8),  # suppressed
        (square(6), 0, 0.2),  # below conf_thr
        (square(7), 0, 0.5),  # past the cap
    ]
    fates = [UNSEEN, BELOW_THRESHOLD, BEYOND_TOP_K] + [SELECTED] * 5
    start = changed({**START, 'min_bbox_size': 4, 'max_per_img': 1}, conf_thr=0.3)
    scene = image(found, [(box, 0, OBJECT) for box in boxes], fates)
    trials = trials_of([scene], start=start)
    assert list(profile(trials, start).losses.values()) == [1] * 8


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        (dict(objective='F2'), 'choose from'),
        (dict(objective='map', conf_thr=[0.3]), 'does not use it'),
        (dict(objective='map', refine='grid'), 'choose from'),
        (dict(operating_point='f1'), 'does not use it'),
        (dict(objective='recall-at-precision', each_class=True, min_objects=3), 'does not use it'),
        (dict(objective='recall-at-precision', each_class=dict(a=90)), 'from 0 to 1'),
        (dict(precision=0.8), 'does not use it'),
        (dict(conf_thr=[]), 'give a list'),
        (dict(nms_iou=[50]), 'from 0 to 1'),
        (dict(nms_iou=np.linspace(0, 1, 102)), 'at most 101'),
        (dict(folds=1), 'from 2 to 20'),
        (dict(seed=0.5), 'whole number'),
    ],
)
def test_bad_plans(options, message):
    with pytest.raises(OptionError, match=message):
        Plan(**options)


@pytest.mark.parametrize('bounds', [(0, 1, 1e-12), (0, 1, 0), (0.5, 0.4, 0.1), (0, np.nan, 0.1)])
def test_bad_ranges(bounds):
    with pytest.raises(OptionError):
        steps(*bounds)


def test_too_few_images():
    with pytest.raises(InputError, match='lower --folds'):
        search(trials_of(generated(3), 'abc'))


def test_crowding_is_said():
    truth = [(square(place), 0, OBJECT) for place in range(120)]
    notes = ' '.join(search(trials_of([image([], truth)] * 5), Plan(nms_iou=[0.5])).notes)
    assert '120 objects of one class, but COCO counts only the best 100' in notes
    assert '5 images have more objects than max_per_img=100' in notes
