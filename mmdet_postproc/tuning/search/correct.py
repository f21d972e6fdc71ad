"""Giving a setting the ``box_correction`` that takes away its boxes' usual offset."""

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

#: A class's own median is blended with that of all classes, and that with 0, at the weight of this
#: many objects. With 10, a hundred COCO images fit noise; with 100, BCCD loses a fifth of its gain.
_PRIOR_OBJECTS = 30


class _Offsets(NamedTuple):
    """A row for each object that was found."""

    images: np.ndarray
    labels: np.ndarray
    shares: np.ndarray  # (n, 4): the correction that would make its best-scored box exact


def corrected(trials: Trials, folds: Folds, fits: Fits) -> Fits:
    """The same detections, with their boxes moved."""
    result = list(fits)
    for bare, users in distinct([changed(setting, box_correction=None) for setting in fits]):
        images, labels, shares = _offsets(trials, bare)
        for fit in users:
            seen = folds.training[fit][images] > 0
            table = _by_class(labels[seen], shares[seen], trials.classes)
            result[fit] = trials.with_tables(bare, box_correction=table)
    return result


def _offsets(trials: Trials, setting: Setting) -> _Offsets:
    stages, parts = trials.stages(setting), []
    for shard in trials.shards(stages):
        for index, (candidates, truth, *_) in enumerate(shard.images(), shard.first):
            found = pipeline.run(candidates, stages)
            rows = first_cover(found.boxes, found.labels, truth.boxes, truth.labels, MATCH_IOU)
            is_found = (rows >= 0) & (truth.kinds == OBJECT)
            boxes, wanted = found.boxes[rows[is_found]], truth.boxes[is_found]
            wanted[:, 2:] += wanted[:, :2]
            shares = (wanted - boxes) / side_lengths(boxes)
            parts.append((np.full(len(boxes), index), truth.labels[is_found], shares))
    trials.after_pass()
    return _Offsets._make(map(np.concatenate, zip(*parts)))


def _by_class(labels: np.ndarray, shares: np.ndarray, classes: int) -> list[tuple[float, ...]]:
    common = _blended(shares, np.zeros(4))
    table = np.array([_blended(shares[labels == label], common) for label in range(classes)])
    table = table.clip(-MAX_OFFSET_FRACTION, MAX_OFFSET_FRACTION).round(3) + 0.0  # no -0.0
    return list(map(tuple, table.tolist()))


def _blended(shares: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """The median, which a box that belongs to a neighbour hardly moves."""
    count = len(shares)
    own = np.median(shares, 0) if count else prior
    return prior + (own - prior) * count / (count + _PRIOR_OBJECTS)
