"""The step of a search for mAP that fits ``box_correction``."""

import numpy as np
import pytest
import reference
from made_up import START, generated, merit, trials_of

from mmdet_postproc import InputError
from mmdet_postproc.core.geometry import Geometry
from mmdet_postproc.tuning import Plan, search
from mmdet_postproc.tuning.literal import literal
from mmdet_postproc.tuning.report.configs import labelled
from mmdet_postproc.tuning.report.summary import summary
from mmdet_postproc.tuning.score.objectives import MeanAP
from mmdet_postproc.tuning.score.trials import changed
from mmdet_postproc.tuning.search import folds
from mmdet_postproc.tuning.search.offsets import corrected

pytestmark = pytest.mark.one_stack
PLAN = Plan('map', nms_iou=[0.5], folds=2)
#: The labels of class a are wider than the detector's boxes, and those of b end higher up.
OFFSETS = np.array([(-0.12, 0, 0, 0), (0, 0, 0, -0.1), (0, 0, 0, 0)])


@pytest.fixture(autouse=True)
def fewer_resamples(monkeypatch):
    monkeypatch.setattr(folds, 'RESAMPLES', 50)


def labelled_otherwise(count, seed):
    images = generated(count, seed=seed)
    for each in images:
        boxes, shares = each.truth.boxes, OFFSETS[each.truth.labels]
        boxes[:, :2] += shares[:, :2] * boxes[:, 2:]
        boxes[:, 2:] *= 1 + shares[:, 2:] - shares[:, :2]
    return images


def fits_of(trials):
    dealt = folds.Folds(trials, 2, 0)
    fits = corrected(trials, dealt, dealt.fixed(trials.start))
    return [np.array(each['postproc']['box_correction']) for each in fits], dealt


def test_it_finds_each_classs_offset_and_gains_on_new_images():
    trials, new = (trials_of(labelled_otherwise(120, seed), 'abc') for seed in (0, 1))
    result = search(trials, PLAN)
    own = result.test_cfg['postproc']
    np.testing.assert_allclose(own['box_correction'], OFFSETS, atol=0.025)
    assert own['class_names'] == list('abc')
    without = changed(result.test_cfg, box_correction=None)
    assert merit(new, MeanAP(), result.test_cfg) > merit(new, MeanAP(), without) + 0.03
    assert result.operating_point.test_cfg['postproc']['box_correction'] == own['box_correction']
    assert 'sides of boxes moved by up to' in ' '.join(summary(result).split())


def test_a_correction_in_the_config_is_replaced_and_not_added_to():
    images, wrong = labelled_otherwise(40, 0), changed(START, box_correction=(0.1, 0.1, 0, 0))
    fresh, again = (fits_of(trials_of(images, 'abc', start))[0] for start in (START, wrong))
    np.testing.assert_equal(again, fresh)


def test_the_methods_compete_with_the_configs_own_correction():
    start = changed(START, box_correction=OFFSETS.tolist())
    result = search(trials_of(labelled_otherwise(40, 0), 'abc', start), PLAN)
    assert result.step('grid').fitted > result.step('start').fitted
    assert result.step('grid').test_cfg['postproc']['box_correction'] == OFFSETS.tolist()


@pytest.mark.parametrize('shares', [[0.1, 0, 0, 0.2], OFFSETS.tolist()])
def test_it_is_written_whole_and_with_names_only_beside_classes(shares):
    setting = changed(START, box_correction=shares, class_names=list('abc'))
    text = literal(labelled(setting))
    assert eval(text) == setting
    assert ("# 'c'" in text) == (len(shares) == 3)


def test_a_fit_does_not_see_its_fold():
    images = generated(40)
    before, dealt = fits_of(trials_of(images, 'abc'))
    for index in np.flatnonzero(dealt.of_image == 0):
        images[index].truth.boxes[:, 2:] *= 1.1
    after, _ = fits_of(trials_of(images, 'abc'))
    assert [np.array_equal(*pair) for pair in zip(before, after)] == [True, False, False]


def test_a_class_without_objects_follows_the_others():
    images = generated(60, classes=2)
    for each in images:
        each.truth.boxes[:, 2] *= 1.1
    table = fits_of(trials_of(images, 'abc'))[0][-1]
    np.testing.assert_allclose(table[2], (0, 0, 0.09, 0), atol=0.02)


def test_exact_boxes_are_left_alone():
    images = generated(20)
    for each in images:
        count, factors = len(each.truth.labels), each.candidates.factors
        boxes, scores, labels = reference.arrays(each.candidates)
        corners = each.truth.boxes[:, :2]
        boxes[:count] = np.hstack((corners, corners + each.truth.boxes[:, 2:]))
        labels[:count], scores[:count], factors[:count], scores[count:] = each.truth.labels, 1, 1, 0
    assert 'box_correction' not in search(trials_of(images, 'abc'), PLAN).test_cfg.get(
        'postproc', {}
    )


def test_a_store_without_the_images_sizes_says_so():
    images = [
        each._replace(candidates=each.candidates.with_geometry(Geometry()))
        for each in labelled_otherwise(12, 0)
    ]
    result = search(trials_of(images, 'abc'), PLAN)
    assert result.step('corrected') is None
    assert any('No box_correction was tried' in note for note in result.notes)
    with pytest.raises(InputError, match="lacks the images' sizes"):
        search(trials_of(images, 'abc', changed(START, box_correction=(0.1, 0, 0, 0))))
