"""The candidates and the ground truth of a split, on disk. docs/tuning.md gives the format."""

from __future__ import annotations

import hashlib
import io
import json
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...core.candidates import Candidates, as_array
from ...errors import InputError
from ...files import atomic_write
from ...runtime.common import ANY_CLASS, DIFFICULT, OBJECT, Truth

VERSION = 1
#: How far an object's best box got: none was seen, ``score_thr`` or ``nms_pre`` cut it, or it is
#: among the candidates.
UNSEEN, BELOW_THRESHOLD, BEYOND_TOP_K, SELECTED = range(4)

_MANIFEST = 'manifest.json'
#: How much of a store stays in memory. Shards past either bound are read again for each setting.
_CACHE_BYTES = 4_000_000_000
_CACHE_BYTES_AN_IMAGE = 200_000


class Manifest(NamedTuple):
    #: A digest of each thing that the candidates depend on, under the name that errors use.
    source: dict[str, str]
    class_names: list[str]
    images: int
    shard_size: int


class Image(NamedTuple):
    candidates: Candidates
    truth: Truth
    reach: np.ndarray  # for each annotation, UNSEEN to SELECTED
    #: Equal scores in different images rank by this, as COCO's evaluation ranks them by image id.
    order: int


class Shard(NamedTuple):
    """Consecutive images."""

    first: int
    candidates: list[Candidates]
    truth: Truth
    truth_starts: np.ndarray  # where each image's annotations start, and the last one's end
    reach: np.ndarray
    order: np.ndarray


class Store:
    def __init__(self, folder: str | Path) -> None:
        """Open a store for reading."""
        self.folder = Path(folder)
        self.manifest = _read_manifest(self.folder)
        self.shard_count = -(-self.manifest.images // self.manifest.shard_size)
        self._digest = hashlib.sha256(_manifest_bytes(self.manifest)).digest()
        self._cache: dict[int, Shard] = {}
        self._room = min(_CACHE_BYTES, _CACHE_BYTES_AN_IMAGE * self.manifest.images)

    @classmethod
    def prepare(cls, folder: Path, manifest: Manifest) -> Store:
        """Start a store, or take up the one that was started from the same source."""
        folder.mkdir(parents=True, exist_ok=True)
        # A run that failed before its first shard has left nothing to protect.
        is_new = not (folder / _MANIFEST).exists()
        if is_new or (cls(folder).manifest != manifest and not any(folder.glob('*.npz'))):
            with atomic_write(folder / _MANIFEST) as file:
                file.write(_manifest_bytes(manifest))
        store = cls(folder)
        if store.manifest != manifest:
            known = store.manifest.source
            changed = [
                name for name, digest in manifest.source.items() if known.get(name) != digest
            ]
            if not changed:
                raise _damaged_manifest(folder, 'it does not describe its data set')
            raise InputError(
                f'the store {folder} was collected with another {" and another ".join(changed)}. '
                'Choose another --work-dir, or delete the store'
            )
        return store

    def images_of(self, shard: int) -> range:
        size = self.manifest.shard_size
        return range(shard * size, min((shard + 1) * size, self.manifest.images))

    def has(self, shard: int) -> bool:
        return self._path(shard).exists()

    def write(self, shard: int, images: Sequence[Image]) -> None:
        candidates, truths, reach, order = zip(*images)
        arrays = dict(
            seal=self._seal(shard),
            order=np.array(order, np.int64),
            has_factors=np.array([candidates[0].factors is not None]),
            counts=np.array([len(found.scores) for found in candidates], np.int64),
            truth_counts=np.array([len(truth.labels) for truth in truths], np.int64),
            reach=np.concatenate(reach).astype(np.int64),
        )
        for name in ('boxes', 'scores', 'labels', 'factors'):
            parts = [getattr(found, name) for found in candidates]
            if parts[0] is not None:
                arrays[name] = np.concatenate(parts)
        for name, parts in zip(Truth._fields, map(list, zip(*truths))):
            arrays[f'truth_{name}'] = np.concatenate(parts)
        with atomic_write(self._path(shard)) as file:
            np.savez(file, **arrays)

    def drop_partial_files(self) -> None:
        """Remove what a killed run was writing. No rank may still be at work."""
        for path in self.folder.glob('.*.partial'):
            path.unlink()

    def __iter__(self) -> Iterator[Shard]:
        for shard in range(self.shard_count):
            yield self._cache[shard] if shard in self._cache else self._read(shard)

    def _path(self, shard: int) -> Path:
        return self.folder / f'{shard:06}.npz'

    def _seal(self, shard: int) -> np.ndarray:
        """Ties a shard to its manifest and its place, so that no other file passes for it."""
        return np.frombuffer(hashlib.sha256(b'%b%d' % (self._digest, shard)).digest(), np.uint8)

    def _read(self, number: int) -> Shard:
        path = self._path(number)
        if not path.exists():
            raise InputError(f'the store lacks {path}: run tune to finish collecting')
        content = path.read_bytes()
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                # np.load stops where a header says, and so could skip the member's checksum.
                arrays = {
                    Path(name).stem: np.lib.format.read_array(io.BytesIO(archive.read(name)))
                    for name in archive.namelist()
                }
            shard = self._checked(number, arrays)
        except Exception as error:  # zipfile and NumPy raise a dozen types on broken bytes
            raise InputError(
                f'the store is damaged at {path} ({type(error).__name__}: {error}). Delete that '
                'file and run again: only its images are predicted anew'
            ) from error
        if len(content) <= self._room:
            self._cache[number], self._room = shard, self._room - len(content)
        return shard

    def _checked(self, number: int, arrays: dict[str, np.ndarray]) -> Shard:
        """The kernels check no index, so every shape and label is checked here."""

        def take(name: str, dtype: Any, *shape: int, within: Any = None) -> np.ndarray:
            array = arrays[name]
            if array.dtype != dtype or array.shape != shape:
                raise ValueError(f'{name} has the wrong type or shape')
            if within and array.size and not within[0] <= array.min() <= array.max() <= within[1]:
                raise ValueError(f'{name} is out of range')
            return as_array(array, dtype)

        def starts(name: str) -> np.ndarray:
            return np.r_[0, take(name, np.int64, len(images), within=(0, 2**31)).cumsum()]

        images, last_class = self.images_of(number), len(self.manifest.class_names) - 1
        if not np.array_equal(arrays['seal'], self._seal(number)):
            raise ValueError('it was written for another manifest or another place')
        bounds, truth_starts = starts('counts'), starts('truth_counts')
        count, annotations = bounds[-1], truth_starts[-1]
        fields = [
            take('boxes', np.float32, count, 4),
            take('scores', np.float32, count),
            take('labels', np.int64, count, within=(0, last_class)),
        ]
        if take('has_factors', np.bool_, 1)[0]:
            fields.append(take('factors', np.float32, count))
        truth = Truth(
            take('truth_boxes', np.float64, annotations, 4),
            take('truth_labels', np.int64, annotations, within=(ANY_CLASS, last_class)),
            take('truth_kinds', np.int64, annotations, within=(0, DIFFICULT)),
        )
        if ((truth.labels == ANY_CLASS) & (truth.kinds == OBJECT)).any():
            raise ValueError('an object has no class')
        return Shard(
            images.start,
            [Candidates(*(f[a:b] for f in fields)) for a, b in zip(bounds, bounds[1:])],
            truth,
            truth_starts,
            take('reach', np.int64, annotations, within=(UNSEEN, SELECTED)),
            take('order', np.int64, len(images)),
        )


def _manifest_bytes(manifest: Manifest) -> bytes:
    return json.dumps({'version': VERSION, **manifest._asdict()}, indent=1).encode()


def _damaged_manifest(folder: Path, reason: Any) -> InputError:
    return InputError(
        f'the store is damaged at {folder / _MANIFEST} ({reason}). Delete {folder} and run again'
    )


def _read_manifest(folder: Path) -> Manifest:
    try:
        content = json.loads((folder / _MANIFEST).read_bytes())
        version = content.pop('version')
        manifest = Manifest(**content) if version == VERSION else None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise _damaged_manifest(folder, repr(error)) from error
    if manifest is None:
        raise InputError(
            f'the store {folder} has format version {version!r}, and this release reads '
            f'{VERSION}. Choose another --work-dir, or delete the store'
        )
    source, names, *sizes = manifest
    if not (
        isinstance(source, dict)
        and isinstance(names, list)
        and all(isinstance(name, str) for name in names)
        and all(type(size) is int and size > 0 for size in sizes)
    ):
        raise _damaged_manifest(folder, 'a field has the wrong type')
    return manifest
