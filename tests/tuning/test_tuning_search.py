"""The search, on stores that no network made."""

import csv
import itertools
import json
import os
from html.parser import HTMLParser

import numpy as np
import pytest
from bench import tune as bench

from mmdet_postproc import InputError, OptionError
from mmdet_postproc.core.candidates import Candidates
from mmdet_postproc.core.options import HeadTraits
from mmdet_postproc.runtime.common import ANY_CLASS, CROWD, DIFFICULT, OBJECT, Truth
from mmdet_postproc.tuning import Plan, Trials, search, steps
from mmdet_postproc.tuning.collect.store import (
    BELOW_THRESHOLD,
    BEYOND_TOP_K,
    SELECTED,
    UNSEEN,
    Image,
)
from mmdet_postproc.tuning.report import outputs
from mmdet_postproc.tuning.score.kernels import FP, OBJECTS, TP
from mmdet_postproc.tuning.score.objectives import F1, LRP, MeanAP, RecallAtPrecision
from mmdet_postproc.tuning.score.trials import changed
from mmdet_postproc.tuning.search import methods
from mmdet_postproc.tuning.search.folds import Folds
from mmdet_postproc.tuning.search.methods import search_methods
from mmdet_postproc.tuning.search.profiles import library_map, losses
from mmdet_postproc.tuning.search.thresholds import search_thresholds

START = bench.START
SMALL_GRID = dict(conf_thr=(0.1, 0.3, 0.5), nms_iou=(0.4, 0.6))


def square(place, size=10):
    return [100 * place, 0, 100 * place + size, size]


def image(found, truth, reach=None):
    """From rows (box, label, score) and (box, label, kind)."""
    boxes, labels, scores = zip(*found) if found else ((), (), ())
    candidates = Candidates(
        np.array(boxes, np.float32).reshape(-1, 4),
        np.array(scores, np.float32),
        np.array(labels, np.int64),
    )
    known = Truth.from_corners(*(zip(*truth) if truth else ((), (), ())))
    return Image(candidates, known, np.array(reach or [SELECTED] * len(truth), np.int64), 0)


def trials_of(folder, images, names=('a', 'b'), start=START, traits=None):
    images = [each._replace(order=order) for order, each in enumerate(images)]
    store = bench.write_store(folder, images, len(images), list(names))
    return Trials(store, traits or HeadTraits(), start)


def generated(count, classes=3, seed=0):
    rng = np.random.default_rng(seed)
    return [bench.generated_image(rng, classes, 60, order) for order in range(count)]


def merit(trials, objective, setting):
    outcome = trials.outcome(setting, objective.coco)
    return objective.scorer(trials, outcome)(np.ones(trials.images))[0]


@pytest.fixture(scope='module')
def trials(tmp_path_factory):
    return trials_of(tmp_path_factory.mktemp('store'), generated(40), 'abc')


def test_matching_by_hand(tmp_path):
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
    trials = trials_of(tmp_path, [image(found, truth), image([], [])], start=dict(nms=None))
    counts = trials.counts(trials.outcome(trials.start))
    assert counts[:, [TP, FP, OBJECTS]].tolist() == [[1, 2, 1], [0, 1, 1]]
    assert F1().merit(counts) == pytest.approx((2 / 4 + 0) / 2)
    assert LRP().shown(LRP().merit(counts)) == pytest.approx(((0.2 / 0.5 + 2) / 3 + 1) / 2)
    assert RecallAtPrecision(0.25).merit(counts) == 0.5
    assert RecallAtPrecision(0.9).merit(counts) == pytest.approx(0.25 - 0.9)


@pytest.mark.parametrize('seed', range(2))
def test_map_and_counts_equal_pycocotools(tmp_path, seed):
    rng = np.random.default_rng(seed)
    images = [bench.generated_image(rng, 2, 400, order) for order in rng.permutation(35)]
    for each in images:  # so that equal scores abound
        each.candidates.scores[:] = each.candidates.scores.round(1)
        each.candidates.factors[:] = 1
    start = dict(nms=dict(type='nms', iou_threshold=0.8))
    trials = Trials(bench.write_store(tmp_path, images, 35, ['a', 'b']), HeadTraits(), start)
    assert trials.outcome(start).ranks.max() > 100

    oracle = bench.pycocotools_evaluation(trials, start)
    oracle.evaluate()
    oracle.accumulate()
    oracle.summarize()
    assert merit(trials, MeanAP(), start) == pytest.approx(oracle.stats[0], abs=1e-12)
    assert library_map(trials, trials.stages(start)) == pytest.approx(tuple(oracle.stats[:2]))

    oracle.params.maxDets, oracle.params.areaRng = [1000], [[-np.inf, np.inf]]
    oracle.evaluate()
    expected = np.zeros((2, 2))
    for entry in filter(None, oracle.evalImgs):
        right = entry['dtMatches'][0][~entry['dtIgnore'][0]] > 0
        expected[entry['category_id']] += right.sum(), (~right).sum()
    assert np.array_equal(trials.counts(trials.outcome(start))[:, [TP, FP]], expected)


@pytest.mark.parametrize('objective', [MeanAP(), F1(), LRP()], ids=lambda o: o.title)
def test_a_weight_is_that_many_copies_of_an_image(tmp_path, objective):
    images, weights = generated(12), np.random.default_rng(1).integers(4, size=12)
    copies = [each for each, weight in zip(images, weights) for _ in range(weight)]
    once, many = trials_of(tmp_path / 'a', images, 'abc'), trials_of(tmp_path / 'b', copies, 'abc')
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
    assert result.best.fitted == pytest.approx(min(cell.score for cell in result.grid.cells))


def test_the_default_grid(trials):
    grid = search(trials).grid
    axis = [value / 100 for value in range(25, 100, 5)]
    places = [(cell.fields['nms_iou'], cell.fields['conf_thr']) for cell in grid.cells]
    assert places == list(itertools.product(axis, axis))


def test_says_when_the_best_cell_is_on_an_edge(trials):
    inside = search(trials, Plan(conf_thr=(0, 0.3, 0.9), nms_iou=[0.5]))
    assert inside.grid.edges == []
    outside = search(trials, Plan(conf_thr=(0.5, 0.7, 0.9), nms_iou=[0.5]))
    assert any('edge of the grid (conf_thr=0.5)' in note for note in outside.notes)


@pytest.mark.parametrize(('name', 'objective'), [('f1', F1()), ('lrp', LRP())])
def test_no_threshold_beats_the_refined_ones(tmp_path, name, objective):
    images = generated(8, classes=2)
    for each in images:
        each.candidates.scores[:] = each.candidates.scores.round(2)
        each.candidates.factors[:] = 1
    trials = trials_of(tmp_path, images)
    found = {s.name: s for s in search(trials, Plan(name, min_objects=1, nms_iou=[0.5])).steps}
    runs = [trials.outcome(changed(START, conf_thr=value / 100)) for value in range(101)]
    counts = np.array([trials.counts(outcome) for outcome in runs])
    single, per_class = objective.merit(counts).max(), objective.of_class(counts).max(0).mean()
    assert per_class > single
    assert found['single'].fitted == pytest.approx(objective.shown(single))
    assert found['per-class'].fitted == pytest.approx(objective.shown(per_class))


def test_a_threshold_separates_neighbouring_floats(tmp_path):
    low = np.float32(0.61234)
    found = [(square(0), 0, np.nextafter(low, np.float32(1))), (square(1), 0, low)]
    result = search(trials_of(tmp_path, [image(found, [(square(0), 0, OBJECT)])] * 5))
    assert result.best.fitted == result.best.held_out == 1


def test_a_rare_class_keeps_the_global_threshold(tmp_path):
    def scene(label, right, wrong):
        found = [(square(0), label, right), (square(1), label, wrong)]
        return image(found, [(square(0), label, OBJECT)])

    images = [scene(0, 0.9, 0.7)] * 25 + [scene(1, 0.4, 0.2)] * 25 + [scene(2, 0.1, 0.06)] * 3
    trials = trials_of(tmp_path, images, 'abc')
    result = search(trials)
    single = next(step for step in result.steps if step.name == 'single')
    first, second, rare = result.test_cfg['postproc']['conf_thr']
    assert 0.7 < first <= 0.9
    assert 0.2 < second <= 0.4
    assert rare == single.test_cfg['postproc']['conf_thr']
    assert search(trials, Plan(min_objects=2)).best.fitted == 1


def test_a_cap_is_found_where_no_threshold_helps(tmp_path):
    def scene(score):
        return image(
            [(square(0), 0, score), (square(1), 0, score - 0.05)], [(square(0), 0, OBJECT)]
        )

    result = search(trials_of(tmp_path, [scene(score) for score in np.linspace(0.3, 0.9, 30)]))
    assert result.test_cfg['postproc']['max_per_class'] == [1, -1]
    assert result.best.fitted == 1


def test_recall_at_precision_meets_its_target(trials):
    result = search(trials, Plan('recall-at-precision', precision=0.95))
    right, wrong, _, objects = result.after.counts.sum(0)
    assert right / (right + wrong) >= 0.95
    assert result.best.fitted == pytest.approx(right / objects)
    fitted = [step.fitted for step in result.steps[2:5]]
    assert fitted[0] <= fitted[1] < fitted[2]


def test_an_unreachable_precision_is_said(tmp_path):
    found = [(square(1), 0, 0.9), (square(0), 0, 0.5)]
    trials = trials_of(tmp_path, [image(found, [(square(0), 0, OBJECT)])] * 5)
    result = search(trials, Plan('recall-at-precision'))
    assert 'No setting reaches the precision 0.9.' in result.notes
    assert result.kept_start


@pytest.mark.parametrize('name', ['f1', 'map'])
def test_a_fold_has_no_say_in_its_own_setting(tmp_path, name):
    def fits(folder, images):
        trials, plan = trials_of(folder, images, 'abc'), Plan(name, nms_iou=[0.5], folds=2)
        folds = Folds(trials, 2, 0)
        searcher, objective = (
            (search_methods, MeanAP()) if name == 'map' else (search_thresholds, F1())
        )
        return folds.of_image, list(searcher(trials, objective, plan, folds)[1].values())[-1]

    images = generated(16)
    fold_of, before = fits(tmp_path / 'a', images)
    others = generated(16, seed=1)
    mixed = [new if fold == 0 else old for old, new, fold in zip(images, others, fold_of)]
    _, after = fits(tmp_path / 'b', mixed)
    assert after[0] == before[0]
    assert after[1] != before[1]


def test_keeps_the_start_when_a_gain_is_only_fitted(tmp_path):
    """Each class is in one image only, so what is learnt of it is of no use elsewhere."""
    images = [
        image(
            [(square(0), label, 0.2 + 0.1 * label), (square(1), label, 0.15 + 0.1 * label)],
            [(square(0), label, OBJECT)],
        )
        for label in range(6)
    ]
    result = search(trials_of(tmp_path, images, 'abcdef'), Plan(min_objects=1, folds=6))
    assert result.best.fitted == 1
    assert result.best.held_out <= result.steps[0].fitted
    assert result.kept_start
    assert result.test_cfg == START


def test_the_interval_holds_the_gain_and_narrows_with_more_images(tmp_path, trials):
    few, many = search(trials), search(trials_of(tmp_path, generated(400), 'abc'))
    assert 0 < few.interval[0] < few.gain < few.interval[1]
    assert np.ptp(many.interval) < np.ptp(few.interval) / 2
    assert search(trials).interval == few.interval


def test_no_detections_at_all(tmp_path):
    trials = trials_of(tmp_path, [image([], [(square(0), 0, OBJECT)], [UNSEEN])] * 5)
    for name in ('f1', 'map', 'lrp', 'recall-at-precision'):
        result = search(trials, Plan(name))
        assert result.kept_start
        assert result.after.losses['no_box'] == 5


def test_the_map_search_finds_consensus_where_only_agreement_tells(tmp_path):
    """Lone ghosts score above and below the object, on which three boxes agree."""
    found = [(square(1), 0, 0.9), *[(square(0), 0, 0.5)] * 3, (square(2), 0, 0.4)]
    trials = trials_of(tmp_path, [image(found, [(square(0), 0, OBJECT)])] * 5)
    result = search(trials, Plan('map', nms_iou=[0.5]))
    assert (result.before.mean_ap, result.after.mean_ap) == pytest.approx((0.5, 1))
    assert result.test_cfg['postproc']['consensus'] == 0.75  # the least that puts the object first


def test_each_cell_of_the_map_search_equals_a_run_of_its_own(trials):
    for cell in search(trials, Plan('map', nms_iou=[0.5], folds=2)).grid.cells:
        assert cell.score == merit(trials, MeanAP(), cell.test_cfg)


def test_the_map_search_is_the_same_however_much_runs_at_once(trials, monkeypatch):
    def searched(cores, images):
        monkeypatch.setattr(os, 'cpu_count', lambda: cores)
        monkeypatch.setattr(methods, '_IMAGES_AT_ONCE', images)
        result = search(trials, Plan('map', nms_iou=[0.5], folds=2))
        return result.steps, [(cell.test_cfg, cell.score) for cell in result.grid.cells]

    assert searched(1, 1) == searched(4, 1000)


def test_the_map_search_leaves_a_fusion_that_selects(trials):
    fused = Trials(trials.store, HeadTraits(threshold_on='fused'), START)
    for each, fusions in ((trials, {'power'}), (fused, {None})):
        result = search(each, Plan('map', nms_iou=[0.5]))
        cells = result.grid.cells
        assert {cell.test_cfg['postproc'].get('fusion') for cell in cells} == fusions
        assert {cell.fields['voting'] for cell in cells} == {'none', 'score', 'paa'}
        assert result.best.fitted == max(cell.score for cell in cells)
        assert result.after.mean_ap == pytest.approx(result.chosen.fitted)
    for setting in (changed(START, fusion='sqrt'), {**START, 'score_thr': 0.01}):
        with pytest.raises(OptionError, match='selects other candidates'):
            fused.outcome(setting)


def test_each_stage_loses_its_object(tmp_path):
    shifted = [502, 0, 512, 10]
    boxes = [*map(square, range(3)), square(3, 2), square(5), shifted, square(6), square(7)]
    found = [
        (square(3, 2), 0, 0.9),  # too small
        (square(5), 0, 0.9),
        (shifted, 0, 0.8),  # suppressed
        (square(6), 0, 0.2),  # below conf_thr
        (square(7), 0, 0.5),  # past the cap
    ]
    reach = [UNSEEN, BELOW_THRESHOLD, BEYOND_TOP_K] + [SELECTED] * 5
    start = changed({**START, 'min_bbox_size': 4, 'max_per_img': 1}, conf_thr=0.3)
    scene = image(found, [(box, 0, OBJECT) for box in boxes], reach)
    trials = trials_of(tmp_path, [scene], start=start)
    assert list(losses(trials, trials.stages(start)).values()) == [1] * 8


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        (dict(objective='F2'), 'choose from'),
        (dict(objective='map', conf_thr=[0.3]), 'does not use it'),
        (dict(objective='map', min_objects=3), 'does not use it'),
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


def test_too_few_images(tmp_path):
    with pytest.raises(InputError, match='lower --folds'):
        search(trials_of(tmp_path, generated(3), 'abc'))


def test_names_stay_text(tmp_path, trials):
    names = ['</h3><script>alert(1)</script>', '=1+1,"\n@x', "'\nraise SystemExit # {{ 7*7 }} \\ é"]
    result = search(trials_of(tmp_path / 'store', generated(40), names))
    settings = dict(custom_imports={}, model={}, names=names)
    outputs.write(tmp_path, result, settings, dict(config=names[0], checkpoint='', split='val'))

    config = {}
    exec((tmp_path / 'tuned.py').read_text(), config)
    assert config['names'] == names
    assert config['model']['test_cfg'] == result.test_cfg
    assert len(result.test_cfg['postproc']['conf_thr']) == 3
    assert '{{' not in (tmp_path / 'tuned.py').read_text()

    with open(tmp_path / 'grid.csv', newline='', encoding='utf-8') as file:
        header, *rows = csv.reader(file)
    assert header[-4:-1] == [f'class {label}: {name}' for label, name in enumerate(names)]
    assert [json.loads(row[-1]) for row in rows] == [cell.test_cfg for cell in result.grid.cells]
    written = json.loads((tmp_path / 'results.json').read_text())
    assert [entry['name'] for entry in written['after']['classes']] == names

    tags, texts, page = [], [], HTMLParser()
    page.handle_starttag, page.handle_data = lambda *tag: tags.append(tag), texts.append
    page.feed((tmp_path / 'report.html').read_text(encoding='utf-8'))
    assert set(names) <= set(texts)
    assert not {'script', 'link', 'img'} & {name for name, _ in tags}
    links = {value for _, pairs in tags for key, value in pairs if key in ('href', 'src')}
    assert links == {'#axes'}
