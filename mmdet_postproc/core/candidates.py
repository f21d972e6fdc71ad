"""The records that flow through the pipeline."""

from __future__ import annotations

import functools
import logging
from typing import Any, NamedTuple, Sequence

import numpy as np

from ..errors import InputError

#: The most candidates of one image, or boxes of one call. They take about 200 bytes each.
MAX_CANDIDATES = 20_000_000
_FLOAT, _WHOLE = np.dtype(np.float32), np.dtype(np.int64)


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
    #: (n, 5) float32, for the tuner: the box that the head would go on to report for each, and by
    #: what it would multiply the score. No stage reads it.
    afterwards: np.ndarray | None = None
    #: (2,) float32 width and height, in the boxes' pixels. Only ``box_correction`` reads it.
    image_size: np.ndarray | None = None

    def check(self, weights: Sequence[float] | None = None) -> None:
        """Refuse what a kernel, which checks no index, could not read safely.

        ``weights`` must have an entry for each of the ``sources``.
        """
        boxes, scores, labels, factors, sizes, sources, afterwards, size = self
        rows = scores.shape
        fits = (
            boxes.ndim == 2
            and boxes.shape[1] >= 4
            and boxes.shape[:1] == rows == labels.shape
            and boxes.dtype == scores.dtype == _FLOAT
            and labels.dtype == _WHOLE
            and (factors is None or (factors.shape, factors.dtype) == (rows, _FLOAT))
            and (sizes is None or (sizes.shape, sizes.dtype) == ((*rows, 2), _FLOAT))
            and (sources is None or (sources.shape, sources.dtype) == (rows, _WHOLE))
            and (afterwards is None or (afterwards.shape, afterwards.dtype) == ((*rows, 5), _FLOAT))
            and (size is None or (size.shape, size.dtype) == ((2,), _FLOAT))
        )
        if not fits:
            given = ((name, f) for name, f in self._asdict().items() if f is not None)
            raise InputError(
                'boxes, scores and labels must have the shapes (n, 4), (n,) and (n,), as float32 '
                'and int64, image_size (2,) and any other field n rows; but there are '
                + ', '.join(f'{name} {field.shape} {field.dtype}' for name, field in given)
            )
        check_count(rows[0])
        if weights is not None and not (0 < sum(weights) < np.inf and min(weights) >= 0):
            raise InputError(f'weights must be finite, from 0 up and not all 0, but are {weights}')
        if sources is not None and rows[0]:
            count = 0 if weights is None else len(weights)
            if not 0 <= sources.min() <= sources.max() < count:
                raise InputError(
                    f'each view or model needs a weight: there are {count} weights, and sources '
                    f'from {sources.min()} to {sources.max()}'
                )

    def take(self, rows: np.ndarray) -> Candidates:
        taken = (None if field is None else field.take(rows, 0) for field in self[:-1])
        return Candidates._make((*taken, self.image_size))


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
    sources = np.arange(len(parts), dtype=np.int64).repeat([len(p.scores) for p in parts])
    return Candidates(boxes, scores, labels, sources=sources)


def as_array(values: Any, dtype: Any) -> np.ndarray:
    array = np.ascontiguousarray(values, dtype)
    return array if array.flags.writeable else array.copy()


def check_count(boxes: int) -> None:
    if boxes > MAX_CANDIDATES:
        refuse_count('boxes', 'pass fewer, or one class at a time')


def refuse_count(what: str, remedy: str) -> None:
    raise InputError(f'more than {MAX_CANDIDATES:,} {what} are past the limit: {remedy}')


@functools.lru_cache(maxsize=None)
def log_non_finite_once() -> None:
    logging.getLogger('mmdet_postproc').warning(
        'Dropped candidates with a non-finite (NaN or infinite) score or box. This is logged once.'
    )
