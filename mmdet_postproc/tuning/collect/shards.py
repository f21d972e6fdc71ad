"""The candidates and the ground truth of a split, a few images at a time."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Callable, NamedTuple

import numpy as np

from ...core.instances import Instances
from ...core.stages.max_candidates import strongest
from ...runtime.common import ANY_CLASS, Truth

#: What the selection did to an object's best box: none was seen, ``score_thr`` or ``nms_pre`` cut
#: it, or it is among the candidates.
UNSEEN, BELOW_THRESHOLD, BEYOND_TOP_K, SELECTED = range(4)
#: About how many images a shard holds, and so the most work that a killed rank must do again.
SHARD_IMAGES = 32

#: How much stays in memory. Shards past either bound are read again for each setting.
_CACHE_BYTES = 4_000_000_000
_CACHE_BYTES_AN_IMAGE = 200_000


class Manifest(NamedTuple):
    #: A digest of each thing that the candidates depend on, under the name that errors use.
    source: dict[str, str]
    class_names: list[str]
    images: int
    shard_size: int


class Image(NamedTuple):
    candidates: Instances
    truth: Truth
    fates: np.ndarray  # for each annotation, UNSEEN to SELECTED
    #: Equal scores in different images rank by this, as COCO's evaluation ranks them by image id.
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
        """With each annotation's label replaced by its entry in ``table``. -1 drops it."""
        has_class = self.truth.labels != ANY_CLASS
        labels = np.where(has_class, table[self.truth.labels], ANY_CLASS)
        rows, truth = ~has_class | (labels >= 0), self.truth._replace(labels=labels)
        return self._replace(truth=Truth._make(f[rows] for f in truth), fates=self.fates[rows])


class Shard(NamedTuple):
    """Consecutive images."""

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
        for found, own, order in zip(self.candidates, rows, self.order.tolist()):
            yield Image(found, Truth._make(f[own] for f in self.truth), self.fates[own], order)


class Shards:
    """Shards that ``read`` makes from their numbers. As many as fit are kept in memory."""

    def __init__(self, manifest: Manifest, read: Callable[[int], Shard]) -> None:
        self.manifest, self._make = manifest, read
        self.shard_count = -(-manifest.images // manifest.shard_size)
        self._cache: dict[int, Shard] = {}
        self._room = _CACHE_BYTES

    @staticmethod
    def in_memory(images: Sequence[Image], class_names: Sequence[str]) -> Shards:
        starts = range(0, len(images), SHARD_IMAGES)
        shards = [Shard.of(first, images[first : first + SHARD_IMAGES]) for first in starts]
        manifest = Manifest({}, list(class_names), len(images), SHARD_IMAGES)
        return Shards(manifest, shards.__getitem__)

    def narrowed(self, count: int) -> Shards:
        """With only the candidates that ``max_candidates=count`` lets through."""

        def read(number: int) -> Shard:
            shard = self.shard(number)
            return shard._replace(candidates=[strongest(each, count) for each in shard.candidates])

        return Shards(self.manifest, read)

    def mapped(self, change: Callable[[int, Image], Image]) -> Shards:
        """With each image replaced by what ``change`` makes of its index and itself."""

        def read(number: int) -> Shard:
            shard = self.shard(number)
            images = enumerate(shard.images(), shard.first)
            return Shard.of(shard.first, [change(*each) for each in images])

        return Shards(self.manifest, read)

    def images_of(self, shard: int) -> range:
        size = self.manifest.shard_size
        return range(shard * size, min((shard + 1) * size, self.manifest.images))

    def shard(self, number: int) -> Shard:
        if number in self._cache:
            return self._cache[number]
        shard = self._make(number)
        size = sum(image.nbytes for image in shard.images())
        if size <= min(self._room, _CACHE_BYTES_AN_IMAGE * len(shard.candidates)):
            self._cache[number], self._room = shard, self._room - size
        return shard

    def image(self, index: int) -> Image:
        number, place = divmod(index, self.manifest.shard_size)
        return list(self.shard(number).images())[place]

    def __iter__(self) -> Iterator[Shard]:
        return map(self.shard, range(self.shard_count))


def first_equal(keys: Iterable[Hashable]) -> np.ndarray:
    """For each key, the index of the first that equals it."""
    firsts: dict[Hashable, int] = {}
    return np.array([firsts.setdefault(key, index) for index, key in enumerate(keys)], np.int64)


def ranks_by_id(ids: Sequence[object]) -> list[int]:
    """``Image.order`` for images of these ids. Without whole numbers it is their own order."""
    if not all(isinstance(each, int) for each in ids):
        return list(range(len(ids)))
    return np.argsort(np.argsort(np.array(ids, object), kind='stable')).tolist()
