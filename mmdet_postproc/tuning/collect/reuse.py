"""Finding the store of another run, which is then only read."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ...errors import InputError
from .shards import Manifest
from .store import Store


def finished_store(folder: Path, manifests: Sequence[Manifest]) -> Store:
    """``folder`` is the store or the work folder that has it."""
    store = Store(folder / 'store' if (folder / 'store').is_dir() else folder)
    store.require(*manifests)
    if store.missing():
        raise InputError(f'the store {store.folder} is not finished: let its own run finish it')
    return store


def stores_behind(configs: Iterable[Path], manifests: Sequence[Manifest]) -> Iterator[Store]:
    """The stores from which one of these config files was tuned, if they fit."""
    for config in configs:
        folders = [config.parent / 'store']
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            folders.append(Path(json.loads((config.parent / 'results.json').read_bytes())['store']))
        for folder in folders:
            with contextlib.suppress(OSError, InputError):
                yield finished_store(folder, manifests)
