"""The candidates and the ground truth of a split, on disk. docs/tuning.md gives the format."""

from __future__ import annotations

import hashlib
import io
import json
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...core.geometry import Geometry
from ...core.instances import Instances, as_array, concatenate
from ...errors import InputError
from ...files import atomic_write
from ...runtime.common import ANY_CLASS, DIFFICULT, OBJECT, Truth
from ..refinement import REFINED
from .shards import SELECTED, UNSEEN, Image, Manifest, Shard, Shards

VERSION = 1
_MANIFEST = 'manifest.json'
#: The array in which each column of the candidates is stored.
_COLUMNS = {
    **{name: name for name in ('boxes', 'scores', 'labels', 'factors')},
    REFINED: 'afterwards',
}


class Store(Shards):
    """The candidates that ``tune`` collected, opened for reading.

    Iterating yields one ``Shard`` at a time.

    Args:
        folder: The store's folder, usually ``WORK_DIR/store``.

    Raises:
        InputError: If the manifest is damaged or has another format version.
    """

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        super().__init__(_read_manifest(self.folder), self._read)
        self._digest = hashlib.sha256(_manifest_bytes(self.manifest)).digest()

    @classmethod
    def prepare(cls, folder: Path, manifest: Manifest, *equivalents: Manifest) -> Store:
        """Create a store, or resume one that was started from the same source."""
        folder.mkdir(parents=True, exist_ok=True)
        # A run that failed before its first shard has left nothing to protect.
        is_new = not (folder / _MANIFEST).exists()
        if is_new or (cls(folder).manifest != manifest and not any(folder.glob('*.npz'))):
            with atomic_write(folder / _MANIFEST) as file:
                file.write(_manifest_bytes(manifest))
        store = cls(folder)
        store.require(manifest, *equivalents)
        return store

    def require(self, *accepted: Manifest) -> None:
        """Raise unless the store has one of these manifests, naming what differs."""
        if self.manifest in accepted:
            return
        stored = self.manifest.source
        changes = [
            [k for k, v in manifest.source.items() if stored.get(k) != v] for manifest in accepted
        ]
        changed = min(changes, key=len)
        if not changed:
            raise _damaged_manifest(self.folder, 'it does not describe its data set')
        raise InputError(
            f'the store {self.folder} was collected with another {" and another ".join(changed)}. '
            'Choose another --work-dir, or delete the store'
        )

    def missing(self) -> list[int]:
        """The shards that are not yet written."""
        return [shard for shard in range(self.shard_count) if not self._path(shard).exists()]

    def write(self, shard: int, images: Sequence[Image]) -> None:
        _, candidates, truth, truth_starts, fates, order = Shard.of(0, images)
        arrays = dict(
            seal=self._signature(shard),
            order=order,
            has_factors=np.array([candidates[0].factors is not None]),
            counts=np.array([len(image.scores) for image in candidates], np.int64),
            truth_counts=np.diff(truth_starts),
            reach=fates,
        )
        columns = concatenate(candidates).columns
        arrays.update(
            (stored, columns[name]) for name, stored in _COLUMNS.items() if name in columns
        )
        sizes = [f.geometry.image_size for f in candidates if f.geometry.original_size is not None]
        if len(sizes) == len(candidates):
            arrays['image_sizes'] = np.stack(sizes)
        arrays.update((f'truth_{name}', field) for name, field in truth._asdict().items())
        with atomic_write(self._path(shard)) as file:
            np.savez(file, **arrays)

    def _path(self, shard: int) -> Path:
        return self.folder / f'{shard:06}.npz'

    def _signature(self, shard: int) -> np.ndarray:
        """A hash of the manifest and the shard number, to detect a misplaced shard file."""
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
            return self._validated(number, arrays)
        except Exception as error:  # zipfile and NumPy raise many types on corrupt data
            raise InputError(
                f'the store is damaged at {path} ({type(error).__name__}: {error}). Delete that '
                'file and run again: only its images are predicted again'
            ) from error

    def _validated(self, number: int, arrays: dict[str, np.ndarray]) -> Shard:
        """Validate every shape and label, since the kernels do no bounds checks."""

        def take(
            name: str, dtype: type, *shape: int, within: tuple[float, float] | None = None
        ) -> np.ndarray:
            array = arrays[name]
            if array.dtype != dtype or array.shape != shape:
                raise ValueError(f'{name} has the wrong type or shape')
            if within and array.size and not within[0] <= array.min() <= array.max() <= within[1]:
                raise ValueError(f'{name} is out of range')
            return as_array(array, dtype)

        def starts(name: str) -> np.ndarray:
            return np.r_[0, take(name, np.int64, len(images), within=(0, 2**31)).cumsum()]

        images, last_class = self.images_of(number), len(self.manifest.class_names) - 1
        if not np.array_equal(arrays['seal'], self._signature(number)):
            raise ValueError('it was written for another manifest or another place')
        bounds, truth_starts = starts('counts'), starts('truth_counts')
        count, annotations = bounds[-1], truth_starts[-1]
        concatenated = Instances(
            take('boxes', np.float32, count, 4),
            take('scores', np.float32, count),
            take('labels', np.int64, count, within=(0, last_class)),
            take('factors', np.float32, count) if take('has_factors', np.bool_, 1)[0] else None,
        )
        if _COLUMNS[REFINED] in arrays:
            concatenated = concatenated.replace(
                **{REFINED: take(_COLUMNS[REFINED], np.float32, count, 5)}
            )
        truth = Truth(
            take('truth_boxes', np.float64, annotations, 4),
            take('truth_labels', np.int64, annotations, within=(ANY_CLASS, last_class)),
            take('truth_kinds', np.int64, annotations, within=(0, DIFFICULT)),
        )
        if ((truth.labels == ANY_CLASS) & (truth.kinds == OBJECT)).any():
            raise ValueError('an object has no class')
        candidates = [concatenated[start:stop] for start, stop in zip(bounds, bounds[1:])]
        if 'image_sizes' in arrays:
            sizes = take('image_sizes', np.float32, len(images), 2, within=(0, np.inf))
            candidates = [
                image.with_geometry(Geometry((w, h)))
                for image, (w, h) in zip(candidates, sizes.tolist())
            ]
        return Shard(
            images.start,
            candidates,
            truth,
            truth_starts,
            take('reach', np.int64, annotations, within=(UNSEEN, SELECTED)),
            take('order', np.int64, len(images)),
        )


def _manifest_bytes(manifest: Manifest) -> bytes:
    return json.dumps({'version': VERSION, **manifest._asdict()}, indent=1).encode()


def _damaged_manifest(folder: Path, reason: str) -> InputError:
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
