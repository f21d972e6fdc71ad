import copy

import numpy as np
import pytest
from bench.coco_eval import coco_map
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mmdet_postproc import InputError

ONE_OBJECT = dict(
    images=[dict(id='a'), dict(id='b')],
    categories=[dict(id=7)],
    annotations=[dict(image_id='a', category_id=7, bbox=[10, 10, 20, 20])],
)


@pytest.mark.parametrize('seed', range(3))
def test_equals_pycocotools(seed, capfd):
    rng = np.random.default_rng(seed)
    boxes = rng.uniform(5, 60, (80, 4))
    images, categories = rng.choice([9, 2, 5], 80), rng.choice([1, 30], 80)
    truth = dict(
        info={},
        images=[dict(id=i) for i in (9, 2, 5, 4)],
        categories=[dict(id=i) for i in (30, 1, 8)],
        annotations=[
            dict(id=n + 1, image_id=i, category_id=c, bbox=b, area=b[2] * b[3], iscrowd=n % 9 == 0)
            for n, (i, c, b) in enumerate(zip(images.tolist(), categories.tolist(), boxes.tolist()))
        ],
    )
    rows = rng.integers(80, size=900)  # more than 100 of a class in an image
    found = images[rows], categories[rows], boxes[rows] + rng.normal(0, 1.2, (900, 4))
    scores = rng.random(900).round(2)
    before = copy.deepcopy(truth)
    result = coco_map(truth, *found, scores)
    assert truth == before
    assert capfd.readouterr() == ('', '')

    oracle = COCO()
    oracle.dataset = truth
    oracle.createIndex()
    table = np.column_stack((found[0], found[2], scores, found[1]))
    evaluation = COCOeval(oracle, oracle.loadRes(table), 'bbox')
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert result == pytest.approx(tuple(evaluation.stats[:2]), abs=1e-12)


def test_a_perfect_answer_and_none():
    assert coco_map(ONE_OBJECT, ['a'], [7], [[10, 10, 20, 20]], [0.5]) == pytest.approx((1, 1))
    assert coco_map(ONE_OBJECT, [], [], [], []) == (0, 0)


@pytest.mark.parametrize(
    ('truth', 'image', 'message'),
    [
        (ONE_OBJECT, 'c', "image 'c'"),
        ({**ONE_OBJECT, 'annotations': []}, 'a', 'no objects'),
        ({'images': []}, 'a', 'not in COCO format'),
        ([], 'a', 'not in COCO format'),
    ],
)
def test_bad_input(truth, image, message):
    with pytest.raises(InputError, match=message):
        coco_map(truth, [image], [7], [[0, 0, 1, 1]], [0.5])
