"""Finding another run's store, to reuse it read-only."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ...errors import InputError
from .shards import Manifest
from .store import Store


def finished_store(folder: Path, manifests: Sequence[Manifest]) -> Store:
    """Open a complete store. ``folder`` is the store or the work folder that contains it."""
    store = Store(folder / 'store' if (folder / 'store').is_dir() else folder)
    store.require(*manifests)
    if store.missing():
        raise InputError(
            f'the store {store.folder} is not finished: resume the run that started it'
        )
    return store


def stores_of_tuned_configs(
    configs: Iterable[Path], manifests: Sequence[Manifest]
) -> Iterator[Store]:
    """The stores that these config files were tuned from, if they match a manifest."""
    for config in configs:
        folders = [config.parent / 'store']
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            folders.append(Path(json.loads((config.parent / 'results.json').read_bytes())['store']))
        for folder in folders:
            with contextlib.suppress(OSError, InputError):
                yield finished_store(folder, manifests)
