"""Writing files so that they are whole or untouched, whatever ends the process."""

from __future__ import annotations

import os
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Iterable, Iterator, Mapping

from .errors import InputError

#: Configs and checkpoints, which no command writes under a name that the user gives.
_NEVER_OUTPUTS = ('.py', '.pth', '.pt')


def require_safe_output(option: str, out: Path, protected: Iterable[str | Path]) -> None:
    """Refuse an output that would replace a folder, a config, a checkpoint or a protected file."""
    if not out.exists():
        return
    if not out.is_file():
        raise InputError(f'{out}: {option} must be a regular file')
    for path in protected:
        if os.path.exists(path) and out.samefile(path):
            raise InputError(f'{option} would overwrite {path}: choose another name')
    if out.suffix.lower() in _NEVER_OUTPUTS:
        raise InputError(f'{option} would overwrite the config or checkpoint {out}')


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Write beside ``path``, and move the file into place only if the block ends well."""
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
    """Replace a set of files so that old and new ones never lie side by side. None removes one.

    The first file goes first and comes last: where it exists, so do the others of its set.
    """
    with ExitStack() as stack:
        for path, content in contents.items():
            if content is not None:
                file = stack.enter_context(atomic_write(path))
                file.write(content)
                file.flush()  # a full disk shows now, while the old files are still there
        for path in contents:
            path.unlink(missing_ok=True)


def drop_partial_files(folder: Path) -> None:
    """Remove what a killed process was writing. No other may be at work in the folder."""
    for path in folder.glob('.*.partial'):
        path.unlink()
