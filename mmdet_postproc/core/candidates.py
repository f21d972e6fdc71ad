"""The records that flow through the pipeline."""

from __future__ import annotations

import functools
import logging
from typing import Any, NamedTuple, Sequence

import numpy as np

from ..errors import InputError

#: The most candidates of one image, or boxes of one call. They take about 200 bytes each.
MAX_CANDIDATES = 20_000_000


class Candidates(NamedTuple):
    """The decoded boxes of one image. Of two with equal scores, the earlier one wins.

    All arrays are C-contiguous and writable, which is how the kernels are compiled, and none is
    ever written to. ``as_array`` makes such an array.
    """

    boxes: np.ndarray  # (n, 4) float32 x1, y1, x2, y2; or (n, k) in another geometry
    scores: np.ndarray  # (n,) float32, before fusion
    labels: np.ndarray  # (n,) int64
    factors: np.ndarray | None = None  # (n,) float32 centerness, IoU or objectness
    sizes: np.ndarray | None = None  # (n, 2) width and height, only for another geometry
    sources: np.ndarray | None = None  # (n,) int64: the view or model that each came from

    def take(self, rows: np.ndarray) -> Candidates:
        return Candidates._make(None if field is None else field.take(rows, 0) for field in self)


class Detections(NamedTuple):
    """The result for one image."""

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    rows: np.ndarray  # the candidate that each came from, for carrying other per-box fields


def pool(parts: Sequence[Candidates]) -> Candidates:
    """The candidates of several views or models as one record, whose ``sources`` say whose each is.

    Their scores must be final, so ``factors`` and ``sizes`` are left behind.
    """
    boxes, scores, labels = (np.concatenate(field) for field in zip(*(p[:3] for p in parts)))
    sources = np.repeat(np.arange(len(parts), dtype=np.int64), [len(p.scores) for p in parts])
    return Candidates(boxes, scores, labels, sources=sources)


def as_array(values: Any, dtype: Any) -> np.ndarray:
    array = np.ascontiguousarray(values, dtype)
    return array if array.flags.writeable else array.copy()


def refuse_count(what: str, remedy: str) -> None:
    raise InputError(f'more than {MAX_CANDIDATES:,} {what} are past the limit: {remedy}')


@functools.lru_cache(maxsize=None)
def log_non_finite_once() -> None:
    logging.getLogger('mmdet_postproc').warning(
        'Dropped candidates with a non-finite (NaN or infinite) score or box. This is logged once.'
    )
