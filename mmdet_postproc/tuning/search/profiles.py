"""One setting in detail: its curves, its COCO mAP, and where it loses objects."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...coco_map import CocoMap, coco_map
from ...core import pipeline
from ...core.options import Limits, Stages
from ...core.options.settings import UNLIMITED
from ...runtime.common import ANY_CLASS, OBJECT
from ..collect.store import SELECTED
from ..score.kernels import covered
from ..score.trials import MATCH_IOU, Setting, Trials, changed
from .result import Profile

CONFIDENCES = np.linspace(0, 1, 101)
#: Where an object's way ends. The first three are the store's values of ``reach``.
FATES = (
    'no_box',
    'score_thr',
    'nms_pre',
    'min_bbox_size',
    'suppression',
    'conf_thr',
    'caps',
    'found',
)


def profile(trials: Trials, setting: Setting) -> Profile:
    stages = trials.stages(setting)
    caps = stages.limits.max_per_class.tolist() or [UNLIMITED] * trials.classes
    return Profile(
        *library_map(trials, stages),
        counts=trials.counts(trials.outcome(setting)),
        conf_thr=np.broadcast_to(stages.limits.conf_thr, trials.classes),
        max_per_class=[None if cap == UNLIMITED else cap for cap in caps],
        curves=trials.counts_from(CONFIDENCES, trials.outcome(changed(setting, conf_thr=None))),
        losses=losses(trials, stages),
    )


def losses(trials: Trials, stages: Stages) -> dict[str, int]:
    """How many objects meet each of ``FATES``: the stage after the last that still had them."""
    method = stages.suppression and stages.suppression._replace(max_num=UNLIMITED)
    uncapped = replace(stages, suppression=method, limits=Limits(stages.limits.conf_thr))
    later = {'conf_thr': replace(uncapped, limits=Limits()), 'caps': uncapped, 'found': stages}
    totals = np.zeros(len(FATES), np.int64)
    for shard in trials.store:
        truth, fates = shard.truth, shard.reach.copy()
        for found, start, stop in zip(shard.candidates, shard.truth_starts, shard.truth_starts[1:]):
            boxes, _, labels, _ = pipeline.run(found, stages, with_nms=False)
            own = truth.boxes[start:stop], truth.labels[start:stop]
            fates[start:stop][covered(boxes, labels, *own, MATCH_IOU)] = SELECTED + 1
        for fate, partial in later.items():
            detections = [pipeline.run(found, partial) for found in shard.candidates]
            fates[trials.match(shard, detections)[1]] = FATES.index(fate)
        totals += np.bincount(fates[truth.kinds == OBJECT], minlength=len(FATES))
    return dict(zip(FATES, totals.tolist()))


def library_map(trials: Trials, stages: Stages) -> CocoMap:
    """COCO mAP from the library, a class at a time: it takes about 1 kB for each detection."""
    found, known = [], []
    for shard, detections in trials.run([stages] * trials.images):
        boxes, scores, labels, _ = map(np.concatenate, zip(*detections))
        sizes = [len(each.scores) for each in detections]
        found.append((np.repeat(shard.order, sizes), labels, boxes, scores))
        known.append((np.repeat(shard.order, np.diff(shard.truth_starts)), *shard.truth))
    images, labels, boxes, scores = map(np.concatenate, zip(*found))
    truth_images, truth_boxes, truth_labels, kinds = map(np.concatenate, zip(*known))

    by_class = []
    for label in np.flatnonzero(trials.objects()):
        rows, own = labels == label, np.isin(truth_labels, (label, ANY_CLASS))
        columns = truth_images[own], truth_boxes[own], kinds[own] != OBJECT
        ground_truth = dict(
            images=[dict(id=image) for image in np.union1d(images[rows], columns[0]).tolist()],
            categories=[dict(id=0)],
            annotations=[
                dict(image_id=image, category_id=0, bbox=box, iscrowd=crowd)
                for image, box, crowd in zip(*(column.tolist() for column in columns))
            ],
        )
        sized = boxes[rows].astype(np.float64)
        sized[:, 2:] -= sized[:, :2]
        by_class.append(coco_map(ground_truth, images[rows], [0] * len(sized), sized, scores[rows]))
    return CocoMap(*np.mean(by_class, 0).tolist())
