"""Validating and locking the work folder before the search starts."""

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

#: The files that a search writes. If the first exists, the others are from the same run.
OUTPUTS = ('tuned.py', 'operating_point.py', 'results.json', 'grid.csv', 'report.html')
_OUTPUT_BYTES = 3_000_000


@contextlib.contextmanager
def claimed(work_dir: Path, inputs: Iterable[str | Path]) -> Iterator[None]:
    """Create and lock the work folder.

    Raises:
        InputError: If it is not writable, is full or in use, or an output would overwrite an input.
    """
    _check_outputs(work_dir, inputs)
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
            f'{in_units(needed)} are needed. Free some space, or choose another --work-dir'
        )


def in_units(size: float) -> str:
    return f'{size / 1e9:.1f} GB' if size >= 1e9 else f'{size / 1e6:.1f} MB'


def _check_outputs(work_dir: Path, inputs: Iterable[str | Path]) -> None:
    outputs = [work_dir / name for name in OUTPUTS if os.path.exists(work_dir / name)]
    for path in filter(os.path.exists, inputs):
        output = next(filter(Path(path).samefile, outputs), None)
        if output is not None:
            raise InputError(
                f'{output} is an input of this run and would be overwritten: '
                'choose another --work-dir'
            )
    for output in outputs:
        if output.is_dir():
            raise InputError(f'{output} is a folder: choose another --work-dir')


def _lock(work_dir: Path, file: IO[bytes]) -> None:
    """Take a lock that is released when the process ends, even if it is killed.

    Windows and some cluster file systems have no such locks, and run unlocked.
    """
    if os.name != 'posix':
        return
    import fcntl

    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            raise InputError(
                f'another run of tune is using {work_dir}: give each its own --work-dir'
            ) from None
