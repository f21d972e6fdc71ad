"""Fitting ``box_correction``: the median offset between detections and their ground truth."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...core import pipeline
from ...core.stages.box_correction import MAX_OFFSET_FRACTION, side_lengths
from ...runtime.common import OBJECT
from ..score.coco_rules import MATCH_IOU
from ..score.kernels import first_cover
from ..score.trials import Setting, Trials, changed
from .folds import Fits, Folds, distinct

#: Shrinkage: a class's median moves towards that of all classes, and that towards 0, with a prior
#: worth this many objects. 10 overfits on a hundred COCO images; 100 loses a fifth of the gain on
#: BCCD.
_PRIOR_OBJECTS = 30


class _Offsets(NamedTuple):
    """One row for each detected object."""

    images: np.ndarray
    labels: np.ndarray
    offsets: np.ndarray  # (n, 4): the error of its highest-scoring box, over the box's size


def corrected(trials: Trials, folds: Folds, fits: Fits) -> Fits:
    """Add a ``box_correction`` to each fit, estimated on its training images."""
    result = list(fits)
    for uncorrected, fit_indices in distinct(
        [changed(setting, box_correction=None) for setting in fits]
    ):
        images, labels, offsets = _offsets(trials, uncorrected)
        for fit in fit_indices:
            is_training = folds.training[fit][images] > 0
            table = _by_class(labels[is_training], offsets[is_training], trials.classes)
            result[fit] = trials.with_tables(uncorrected, box_correction=table)
    return result


def _offsets(trials: Trials, setting: Setting) -> _Offsets:
    stages, parts = trials.stages(setting), []
    for shard in trials.shards(stages):
        for index, (candidates, truth, *_) in enumerate(shard.images(), shard.first):
            detections = pipeline.run(candidates, stages)
            rows = first_cover(
                detections.boxes, detections.labels, truth.boxes, truth.labels, MATCH_IOU
            )
            is_detected = (rows >= 0) & (truth.kinds == OBJECT)
            boxes, targets = detections.boxes[rows[is_detected]], truth.boxes[is_detected]
            targets[:, 2:] += targets[:, :2]
            offsets = (targets - boxes) / side_lengths(boxes)
            parts.append((np.full(len(boxes), index), truth.labels[is_detected], offsets))
    trials.after_pass()
    return _Offsets._make(map(np.concatenate, zip(*parts)))


def _by_class(labels: np.ndarray, offsets: np.ndarray, classes: int) -> list[tuple[float, ...]]:
    overall = _shrunk_median(offsets, np.zeros(4))
    table = np.array(
        [_shrunk_median(offsets[labels == label], overall) for label in range(classes)]
    )
    table = table.clip(-MAX_OFFSET_FRACTION, MAX_OFFSET_FRACTION).round(3) + 0.0  # no -0.0
    return list(map(tuple, table.tolist()))


def _shrunk_median(offsets: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """The median, which is robust to mismatched boxes, shrunk towards ``prior``."""
    count = len(offsets)
    median = np.median(offsets, 0) if count else prior
    return prior + (median - prior) * count / (count + _PRIOR_OBJECTS)
