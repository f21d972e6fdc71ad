"""The one record of boxes that flows through the pipeline."""

from __future__ import annotations

import functools
import logging
from typing import Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..errors import InputError
from .geometry import Geometry

#: The maximum number of candidates in one image, or of boxes in one call. Each takes ~200 bytes.
MAX_CANDIDATES = 20_000_000
_FLOAT, _INTEGER = np.dtype(np.float32), np.dtype(np.int64)
#: The type, and the shape of one row, of the columns that kernels read.
_KERNEL_COLUMNS = {
    'scores': (_FLOAT, ()),
    'labels': (_INTEGER, ()),
    'factors': (_FLOAT, ()),
    'sizes': (_FLOAT, (2,)),
    'sources': (_INTEGER, ()),
}
_ORIGINAL = Geometry()


class Instances:
    """The candidates or the detections of one image, as named columns with a row for each box.

    Indexing it with an array of rows, a mask or a slice selects from every column. A column of any
    other name, such as masks or pyramid levels, follows its boxes through all stages. Of two boxes
    with equal scores the earlier wins.

    Arrays are C-contiguous and writable, which is how the kernels are compiled, and none is ever
    written to. ``as_array`` makes such an array.

    Args:
        boxes: (n, 4) float32 x1, y1, x2, y2; or (n, k) for other boxes, such as rotated ones.
        scores: (n,) float32.
        labels: (n,) int64.
        factors: (n,) float32 centerness, IoU or objectness, until it is fused into the scores.
        geometry: The frame that the boxes are in.
        **columns: More arrays of n rows. None is the same as leaving one out.
    """

    __slots__ = ('__dict__', 'geometry')
    __iter__ = None  # it is not a sequence of rows

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    factors: np.ndarray | None = None
    #: (n, 2) float32 width and height, only for boxes that are not axis-aligned.
    sizes: np.ndarray | None = None
    #: (n,) int64: the view or model that each box came from.
    sources: np.ndarray | None = None
    #: (n,) int64, in the pipeline's results: the row of the candidate that each came from.
    indices: np.ndarray

    def __init__(
        self,
        boxes: np.ndarray,
        scores: np.ndarray,
        labels: np.ndarray,
        factors: np.ndarray | None = None,
        *,
        geometry: Geometry = _ORIGINAL,
        **columns: np.ndarray | None,
    ) -> None:
        self.geometry, self.boxes, self.scores, self.labels = geometry, boxes, scores, labels
        if factors is not None:
            self.factors = factors
        for name, column in columns.items():
            if column is not None:
                setattr(self, name, column)

    @property
    def columns(self) -> dict[str, np.ndarray]:
        """The columns that it has, by name."""
        return self.__dict__

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: np.ndarray | slice) -> Instances:
        if isinstance(rows, slice) and rows.step is None:
            return self._with({name: data[rows] for name, data in self.__dict__.items()})
        if isinstance(rows, slice) or rows.dtype == bool:  # a strided view would not be contiguous
            rows = np.arange(len(self))[rows]
        return self.take(rows)

    def take(self, rows: np.ndarray, **columns: np.ndarray) -> Instances:
        """The rows with these indices. ``columns`` are added or replaced, and have one row each."""
        for name, data in self.__dict__.items():
            if name not in columns:
                columns[name] = data.take(rows, 0)
        return self._with(columns)

    def __repr__(self) -> str:
        return f'Instances({self.columns}, {self.geometry})'

    def replace(self, **columns: np.ndarray) -> Instances:
        """A record with these columns added or replaced."""
        return self._with({**self.__dict__, **columns})

    def with_geometry(self, geometry: Geometry) -> Instances:
        """The same columns, declared to be in another frame."""
        return Instances(**self.columns, geometry=geometry)

    def in_original_image(self) -> Instances:
        """With the boxes mapped to the original image's coordinates."""
        if self.geometry.is_original:
            return self
        mapped = self.replace(boxes=self.geometry.to_original(self.boxes))
        return mapped.with_geometry(Geometry(self.geometry.original_size))

    def check(self, weights: Sequence[float] | None = None) -> None:
        """Raise ``InputError`` for columns that the kernels, which check no index, cannot read.

        Args:
            weights: One for each view or model that ``sources`` refers to.
        """
        boxes = self.boxes
        fits = boxes.ndim == 2 and boxes.shape[1] >= 4 and boxes.dtype == _FLOAT
        rows = boxes.shape[:1]
        for name, column in self.__dict__.items():
            expected = _KERNEL_COLUMNS.get(name)
            if expected is None:
                fits = fits and column.shape[:1] == rows
            else:
                fits = fits and column.dtype == expected[0] and column.shape == rows + expected[1]
        if not fits:
            actual = (f'{name} {data.shape} {data.dtype}' for name, data in self.columns.items())
            raise InputError(
                'boxes, scores and labels must have the shapes (n, 4), (n,) and (n,), as float32 '
                f'and int64, and any other column n rows; but there are {", ".join(actual)}'
            )
        check_count(len(boxes))
        if weights is not None and not (0 < sum(weights) < np.inf and min(weights) >= 0):
            raise InputError(f'weights must be finite, from 0 up and not all 0, but are {weights}')
        if self.sources is not None and len(boxes):
            count = 0 if weights is None else len(weights)
            low, high = self.sources.min(), self.sources.max()
            if not 0 <= low <= high < count:
                raise InputError(
                    f'each view or model needs a weight: there are {count} weights, and sources '
                    f'from {low} to {high}'
                )

    def _with(self, columns: dict[str, np.ndarray]) -> Instances:
        other = object.__new__(Instances)
        other.__dict__, other.geometry = columns, self.geometry
        return other


def concatenate(parts: Sequence[Instances]) -> Instances:
    """The rows of all parts, in the columns that they all have and with the first's geometry."""
    names = [name for name in parts[0].columns if all(name in part.columns for part in parts)]
    columns = {name: np.concatenate([part.columns[name] for part in parts]) for name in names}
    return Instances(**columns, geometry=parts[0].geometry)


def pool(parts: Sequence[Instances]) -> Instances:
    """Concatenate several views or models in one frame. ``sources`` is each row's part index."""
    sources = np.arange(len(parts), dtype=np.int64).repeat([len(part) for part in parts])
    return concatenate(parts).replace(sources=sources)


def as_array(values: ArrayLike, dtype: DTypeLike) -> np.ndarray:
    """A C-contiguous and writable array of this type, without a copy if possible."""
    array = np.ascontiguousarray(values, dtype)
    return array if array.flags.writeable else array.copy()


def check_count(boxes: int) -> None:
    """Raise ``InputError`` for more than ``MAX_CANDIDATES`` boxes."""
    if boxes > MAX_CANDIDATES:
        refuse_count('boxes', 'pass fewer, or one class at a time')


def refuse_count(what: str, remedy: str) -> None:
    """Raise the error for more than ``MAX_CANDIDATES`` of ``what``."""
    raise InputError(f'more than {MAX_CANDIDATES:,} {what} are past the limit: {remedy}')


@functools.lru_cache(maxsize=None)
def log_non_finite_once() -> None:
    """Warn that candidates with a NaN or an infinity were dropped."""
    logging.getLogger('mmdet_postproc').warning(
        'Dropped candidates with a non-finite (NaN or infinite) score or box. This is logged once.'
    )
