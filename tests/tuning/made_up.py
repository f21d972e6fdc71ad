"""Images that no network made."""

import copy
from unittest import mock

import numpy as np
import pytest
from bench import tune as bench

from mmdet_postproc.core.config.traits import HeadTraits
from mmdet_postproc.core.instances import Instances
from mmdet_postproc.runtime.common import Truth
from mmdet_postproc.tuning import Trials
from mmdet_postproc.tuning.collect.shards import SELECTED, Image, Shards

START = bench.START


def square(place, size=10):
    return [100 * place, 0, 100 * place + size, size]


def image(found, truth, fates=None):
    """From rows (box, label, score) and (box, label, kind)."""
    boxes, labels, scores = zip(*found) if found else ((), (), ())
    candidates = Instances(
        np.array(boxes, np.float32).reshape(-1, 4),
        np.array(scores, np.float32),
        np.array(labels, np.int64),
    )
    known = Truth.from_corners(*(zip(*truth) if truth else ((), (), ())))
    return Image(candidates, known, np.array(fates or [SELECTED] * len(truth), np.int64), 0)


def trials_of(images, names='ab', start=START, **more):
    images = [each._replace(order=order) for order, each in enumerate(images)]
    return Trials(Shards.in_memory(images, names), HeadTraits(), start, **more)


def generated(count, classes=3, seed=0, candidates=60):
    rng = np.random.default_rng(seed)
    return [bench.generated_image(rng, classes, candidates, order) for order in range(count)]


def by_chance(count, seed, powers=(1, 1), unseen=(0, 0)):
    """Lone boxes, of which one of class c is right with the chance score ** powers[c]. Each image
    also has unseen[c] objects that no box finds."""
    rng, images = np.random.default_rng(seed), []
    for _ in range(count):
        labels, scores = rng.integers(len(powers), size=12), rng.uniform(0.05, 1, 12)
        right = np.flatnonzero(rng.random(12) < scores ** np.take(powers, labels))
        truth = [(square(place), labels[place], 0) for place in right]
        truth += [(square(20), label, 0) for label in np.repeat(range(len(unseen)), unseen)]
        images.append(image(list(zip(map(square, range(12)), labels, scores)), truth))
    return images


def counts(trials, setting):
    return trials.counts(trials.outcome(setting))


def merit(trials, objective, setting):
    outcome = trials.outcome(setting, objective.coco)
    return objective.scorer(trials, outcome)(np.ones(trials.images))[0]


def federate(file, rng):
    """Give an annotation file's content federated labels: each image loses some of its own."""
    ids = [category['id'] for category in file['categories']]
    for category in file['categories']:
        category['frequency'] = 'f'
    for image in file['images']:
        own = [entry for entry in file['annotations'] if entry['image_id'] == image['id']]
        kept = [entry for entry in own if rng.random() < 0.7]
        present, had = ({entry['category_id'] for entry in each} for each in (kept, own))
        lost = {entry['category_id'] for entry in own if entry not in kept}
        image['neg_category_ids'] = [each for each in ids if each not in had and rng.random() < 0.5]
        image['not_exhaustive_category_ids'] = sorted(present & lost)
        file['annotations'] = [e for e in file['annotations'] if e not in own or e in kept]
    for number, entry in enumerate(file['annotations'], 1):
        entry.update(id=number, area=entry['bbox'][2] * entry['bbox'][3])


def lvis_ap(path, detections):
    """By lvis-api, which still uses an alias that NumPy has dropped."""
    lvis = pytest.importorskip('lvis', reason='needs lvis-api')
    with mock.patch.object(np, 'float', float, create=True):
        truth = lvis.LVIS(str(path))
        evaluation = lvis.LVISEval(
            truth, lvis.LVISResults(truth, copy.deepcopy(detections)), 'bbox'
        )
        evaluation.run()
    return evaluation.results['AP']
