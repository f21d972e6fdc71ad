"""Atomic file writes: an interrupted process leaves either the old file or the complete new one."""

from __future__ import annotations

import os
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Iterable, Iterator, Mapping

from .errors import InputError

#: Configs and checkpoints, which an output path given by the user must never overwrite.
_PROTECTED_SUFFIXES = ('.py', '.pth', '.pt')


def require_safe_output(option: str, out: Path, protected: Iterable[str | Path]) -> None:
    """Refuse an output that would replace a folder, a config, a checkpoint or a protected file."""
    if not out.exists():
        return
    if not out.is_file():
        raise InputError(f'{out}: {option} must be a regular file')
    for path in protected:
        if os.path.exists(path) and out.samefile(path):
            raise InputError(f'{option} would overwrite {path}: choose another name')
    if out.suffix.lower() in _PROTECTED_SUFFIXES:
        raise InputError(f'{option} would overwrite the config or checkpoint {out}')


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Write to a temporary file next to ``path``, and rename it if the block raises no error."""
    partial = path.with_name(f'.{uuid.uuid4().hex}.partial')
    try:
        with open(partial, 'xb') as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def replace_together(contents: Mapping[Path, bytes | None]) -> None:
    """Replace a set of files without ever mixing old and new ones. None deletes a file.

    The first file is removed first and written last, so if it exists, the set is complete.
    """
    with ExitStack() as stack:
        for path, content in contents.items():
            if content is not None:
                file = stack.enter_context(atomic_write(path))
                file.write(content)
                file.flush()  # detect a full disk before the old files are removed
        for path in contents:
            path.unlink(missing_ok=True)


def drop_partial_files(folder: Path) -> None:
    """Remove the temporary files of a killed process. Nothing else may be writing there."""
    for path in folder.glob('.*.partial'):
        path.unlink()
