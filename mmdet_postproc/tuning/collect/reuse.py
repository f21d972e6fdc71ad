"""Finding the store of another run, which is then only read."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Sequence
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


def store_behind(configs: Iterable[Path], manifests: Sequence[Manifest]) -> Store | None:
    """The store from which one of these config files was tuned, if it fits."""
    for config in configs:
        folders = [config.parent / 'store']
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            folders.append(Path(json.loads((config.parent / 'results.json').read_bytes())['store']))
        for folder in folders:
            with contextlib.suppress(OSError, InputError):
                return finished_store(folder, manifests)
    return None
