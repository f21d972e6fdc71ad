"""The work folder: making sure before the work that it can take the results."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from ..errors import InputError
from ..files import drop_partial_files

#: What a search writes. The first is there only if the others are of the same run.
OUTPUTS = ('tuned.py', 'operating_point.py', 'results.json', 'grid.csv', 'report.html')
_OUTPUT_BYTES = 3_000_000


@contextlib.contextmanager
def claimed(work_dir: Path, inputs: Iterable[str | Path]) -> Iterator[None]:
    """Hold a folder that can be written, that no other run holds, and that has no input in the
    place of an output."""
    _protect(work_dir, inputs)
    with contextlib.ExitStack() as stack:
        try:
            work_dir.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=work_dir).close()
            lock = stack.enter_context(open(work_dir / '.lock', 'ab'))
        except OSError as error:
            raise InputError(
                f'cannot write in {work_dir} ({error.strerror}): choose another --work-dir'
            ) from error
        _lock(work_dir, lock)
        drop_partial_files(work_dir)
        require_room(work_dir, 0)
        yield


def require_room(folder: Path, store_bytes: float) -> None:
    free, needed = shutil.disk_usage(folder).free, store_bytes + _OUTPUT_BYTES
    if free < needed:
        raise InputError(
            f'the disk of {folder} has no room: {in_units(free)} are free, and about '
            f'{in_units(needed)} are needed. Make room, or choose another --work-dir'
        )


def in_units(size: float) -> str:
    return f'{size / 1e9:.1f} GB' if size >= 1e9 else f'{size / 1e6:.1f} MB'


def _protect(work_dir: Path, inputs: Iterable[str | Path]) -> None:
    outputs = [work_dir / name for name in OUTPUTS if os.path.exists(work_dir / name)]
    for path in filter(os.path.exists, inputs):
        for output in filter(Path(path).samefile, outputs):
            raise InputError(
                f'{output} is an input of this run and would be overwritten: '
                'choose another --work-dir'
            )
    for output in filter(Path.is_dir, outputs):
        raise InputError(f'{output} is a folder: choose another --work-dir')


def _lock(work_dir: Path, file: IO[bytes]) -> None:
    """The lock ends with the process, however that ends. Windows and some cluster file systems
    have no such locks, and go without."""
    if os.name != 'posix':
        return
    import fcntl

    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            raise InputError(
                f'another run of tune is at work in {work_dir}: give each its own --work-dir'
            ) from None
