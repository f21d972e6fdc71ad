"""The candidates and the ground truth of a split, in shards of a few images."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Callable, NamedTuple

import numpy as np

from ...core.instances import Instances
from ...core.stages.max_candidates import strongest
from ...runtime.common import ANY_CLASS, Truth

#: The outcome of selection for an object's best box: no box matched, it was dropped by
#: ``score_thr`` or by ``nms_pre``, or it is a candidate.
UNSEEN, BELOW_THRESHOLD, BEYOND_TOP_K, SELECTED = range(4)
#: The approximate number of images in a shard, which bounds the work lost if a rank is killed.
SHARD_IMAGES = 32

#: Limits of the in-memory cache. A shard beyond either is read again for each setting.
_CACHE_BYTES = 4_000_000_000
_CACHE_BYTES_PER_IMAGE = 200_000


class Manifest(NamedTuple):
    """What a store was collected from, and its layout."""

    #: A digest of each input that the candidates depend on, keyed by its name in error messages.
    source: dict[str, str]
    class_names: list[str]
    images: int
    shard_size: int


class Image(NamedTuple):
    """One image's candidates and ground truth."""

    candidates: Instances
    truth: Truth
    fates: np.ndarray  # for each annotation, UNSEEN to SELECTED
    #: Breaks score ties between images, as the image id does in COCO's evaluation.
    order: int

    @property
    def nbytes(self) -> int:
        return sum(field.nbytes for field in (*self.candidates.columns.values(), *self.truth))

    def federated(self, verified: np.ndarray | None) -> Image:
        """See ``Truth.federated``. None changes nothing."""
        if verified is None:
            return self
        truth = self.truth.federated(verified)
        fates = np.pad(self.fates, (0, len(truth.labels) - len(self.fates)))
        return self._replace(truth=truth, fates=fates)

    def relabelled(self, table: np.ndarray) -> Image:
        """Map each annotation's label through ``table``. An entry of -1 drops the annotation."""
        has_class = self.truth.labels != ANY_CLASS
        labels = np.where(has_class, table[self.truth.labels], ANY_CLASS)
        rows, truth = ~has_class | (labels >= 0), self.truth._replace(labels=labels)
        return self._replace(truth=Truth._make(f[rows] for f in truth), fates=self.fates[rows])


class Shard(NamedTuple):
    """Consecutive images, starting at index ``first``, with their ground truth concatenated."""

    first: int
    candidates: list[Instances]
    truth: Truth
    truth_starts: np.ndarray  # where each image's annotations start, and the last one's end
    fates: np.ndarray
    order: np.ndarray

    @classmethod
    def of(cls, first: int, images: Sequence[Image]) -> Shard:
        candidates, truths, fates, order = zip(*images)
        return cls(
            first,
            list(candidates),
            Truth._make(map(np.concatenate, zip(*truths))),
            np.cumsum([0, *map(len, fates)], dtype=np.int64),
            np.concatenate(fates).astype(np.int64),
            np.array(order, np.int64),
        )

    def images(self) -> Iterator[Image]:
        rows = map(slice, self.truth_starts, self.truth_starts[1:])
        for candidates, image_rows, order in zip(self.candidates, rows, self.order.tolist()):
            yield Image(
                candidates,
                Truth._make(f[image_rows] for f in self.truth),
                self.fates[image_rows],
                order,
            )


class Shards:
    """A sequence of shards, loaded on demand by ``read(number)`` and cached while they fit."""

    def __init__(self, manifest: Manifest, read: Callable[[int], Shard]) -> None:
        self.manifest, self._read_shard = manifest, read
        self.shard_count = -(-manifest.images // manifest.shard_size)
        self._cache: dict[int, Shard] = {}
        self._free_bytes = _CACHE_BYTES

    @staticmethod
    def in_memory(images: Sequence[Image], class_names: Sequence[str]) -> Shards:
        starts = range(0, len(images), SHARD_IMAGES)
        shards = [Shard.of(first, images[first : first + SHARD_IMAGES]) for first in starts]
        manifest = Manifest({}, list(class_names), len(images), SHARD_IMAGES)
        return Shards(manifest, shards.__getitem__)

    def narrowed(self, count: int) -> Shards:
        """A view with only the candidates that ``max_candidates=count`` keeps."""

        def read(number: int) -> Shard:
            shard = self.shard(number)
            return shard._replace(
                candidates=[strongest(image, count) for image in shard.candidates]
            )

        return Shards(self.manifest, read)

    def mapped(self, change: Callable[[int, Image], Image]) -> Shards:
        """A view in which each image is replaced by ``change(index, image)``."""

        def read(number: int) -> Shard:
            shard = self.shard(number)
            images = enumerate(shard.images(), shard.first)
            return Shard.of(shard.first, [change(index, image) for index, image in images])

        return Shards(self.manifest, read)

    def images_of(self, shard: int) -> range:
        size = self.manifest.shard_size
        return range(shard * size, min((shard + 1) * size, self.manifest.images))

    def shard(self, number: int) -> Shard:
        if number in self._cache:
            return self._cache[number]
        shard = self._read_shard(number)
        size = sum(image.nbytes for image in shard.images())
        if size <= min(self._free_bytes, _CACHE_BYTES_PER_IMAGE * len(shard.candidates)):
            self._cache[number], self._free_bytes = shard, self._free_bytes - size
        return shard

    def image(self, index: int) -> Image:
        number, offset = divmod(index, self.manifest.shard_size)
        return list(self.shard(number).images())[offset]

    def __iter__(self) -> Iterator[Shard]:
        return map(self.shard, range(self.shard_count))


def first_equal(keys: Iterable[Hashable]) -> np.ndarray:
    """For each key, the index of the first that equals it."""
    firsts: dict[Hashable, int] = {}
    return np.array([firsts.setdefault(key, index) for index, key in enumerate(keys)], np.int64)


def ranks_by_id(ids: Sequence[object]) -> list[int]:
    """``Image.order`` for these image ids: their rank, or their position if not all are ints."""
    if not all(isinstance(image_id, int) for image_id in ids):
        return list(range(len(ids)))
    return np.argsort(np.argsort(np.array(ids, object), kind='stable')).tolist()
