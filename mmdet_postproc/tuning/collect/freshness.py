"""Noticing a store that the detector would no longer produce, as after an edit of its code."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...core.instances import Instances
from ...core.stages.max_candidates import strongest
from ..refinement import REFINED
from .store import Store

#: How many of an image's best candidates are compared.
_COMPARED = 500
#: What another device or float type may change: a score, and a side in pixels and as a fraction
#: of the box. It also moves a few candidates across ``score_thr`` and ``nms_pre``.
_SCORE_TOLERANCE, _PIXEL_TOLERANCE, _SIZE_TOLERANCE = 0.005, 0.1, 0.003
_MAX_UNMATCHED_FRACTION, _MAX_UNMATCHED = 0.1, 2


def batches_to_check(store: Store, batch_size: int) -> Iterator[range]:
    """From the first, the middle and the last finished shard, the batch with most candidates."""
    finished = sorted(set(range(store.shard_count)) - set(store.missing()))
    for number in dict.fromkeys(finished[:1] + finished[len(finished) // 2 :][:1] + finished[-1:]):
        counts = [len(found.scores) for found in store.shard(number).candidates]
        start = int(np.argmax(counts)) // batch_size * batch_size
        yield store.images_of(number)[start : start + batch_size]


def are_alike(stored: Instances, new: Instances) -> bool:
    """Whether two predictions of one image differ by no more than rounding explains."""
    if (stored.factors is None) != (new.factors is None):
        return False
    return _is_contained(stored, new) and _is_contained(new, stored)


def _is_contained(found: Instances, others: Instances) -> bool:
    ours = strongest(found, _COMPARED)
    theirs = strongest(others, 2 * _COMPARED)
    values, other_values = _values(ours), _values(theirs)
    sizes = np.abs(ours.boxes[:, 2:] - ours.boxes[:, :2]).max(1, keepdims=True)
    is_side = np.arange(values.shape[1]) < (8 if REFINED in ours.columns else 4)
    tolerance = np.where(is_side, _PIXEL_TOLERANCE + _SIZE_TOLERANCE * sizes, _SCORE_TOLERANCE)
    is_close = np.isclose(values[:, None], other_values, 0, tolerance[:, None], equal_nan=True)
    is_matched = (is_close.all(2) & (ours.labels[:, None] == theirs.labels)).any(1)
    allowed = _MAX_UNMATCHED_FRACTION * len(is_matched)
    return np.count_nonzero(~is_matched) <= max(allowed, min(_MAX_UNMATCHED, len(is_matched) - 1))


def _values(found: Instances) -> np.ndarray:
    """A row for each candidate: first the sides of its boxes, and then its scores."""
    columns = (found.boxes, found.columns.get(REFINED), found.scores, found.factors)
    return np.column_stack([column for column in columns if column is not None])
