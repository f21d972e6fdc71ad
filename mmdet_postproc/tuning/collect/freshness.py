"""Detecting a stale store, whose candidates the detector no longer predicts."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...core.instances import Instances
from ...core.stages.max_candidates import strongest
from ..refinement import REFINED
from .store import Store

#: How many of an image's best candidates are compared.
_MAX_COMPARED = 500
#: Tolerances for another device or dtype: for a score, and for a coordinate in pixels and as a
#: fraction of the box size. Rounding also moves a few candidates across ``score_thr`` and
#: ``nms_pre``, so some may be unmatched.
_SCORE_TOLERANCE, _PIXEL_TOLERANCE, _SIZE_TOLERANCE = 0.005, 0.1, 0.003
_MAX_UNMATCHED_FRACTION, _MAX_UNMATCHED = 0.1, 2


def batches_to_check(store: Store, batch_size: int) -> Iterator[range]:
    """From the first, the middle and the last finished shard, the batch with most candidates."""
    finished = sorted(set(range(store.shard_count)) - set(store.missing()))
    for number in dict.fromkeys(finished[:1] + finished[len(finished) // 2 :][:1] + finished[-1:]):
        counts = [len(candidates.scores) for candidates in store.shard(number).candidates]
        start = int(np.argmax(counts)) // batch_size * batch_size
        yield store.images_of(number)[start : start + batch_size]


def are_close(stored: Instances, new: Instances) -> bool:
    """Whether two predictions of one image differ by no more than rounding explains."""
    if (stored.factors is None) != (new.factors is None):
        return False
    return _is_contained(stored, new) and _is_contained(new, stored)


def _is_contained(candidates: Instances, others: Instances) -> bool:
    """Whether nearly all of the top ``candidates`` have a close match in ``others``."""
    top = strongest(candidates, _MAX_COMPARED)
    other_top = strongest(others, 2 * _MAX_COMPARED)
    values, other_values = _values(top), _values(other_top)
    sizes = np.abs(top.boxes[:, 2:] - top.boxes[:, :2]).max(1, keepdims=True)
    is_coordinate = np.arange(values.shape[1]) < (8 if REFINED in top.columns else 4)
    tolerance = np.where(
        is_coordinate, _PIXEL_TOLERANCE + _SIZE_TOLERANCE * sizes, _SCORE_TOLERANCE
    )
    is_close = np.isclose(values[:, None], other_values, 0, tolerance[:, None], equal_nan=True)
    is_matched = (is_close.all(2) & (top.labels[:, None] == other_top.labels)).any(1)
    allowed = _MAX_UNMATCHED_FRACTION * len(is_matched)
    return np.count_nonzero(~is_matched) <= max(allowed, min(_MAX_UNMATCHED, len(is_matched) - 1))


def _values(candidates: Instances) -> np.ndarray:
    """One row for each candidate: its box coordinates, then its scores."""
    columns = (
        candidates.boxes,
        candidates.columns.get(REFINED),
        candidates.scores,
        candidates.factors,
    )
    return np.column_stack([column for column in columns if column is not None])
