"""Which images each file covers. A result file does not list the images where it found nothing."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple, Sequence

import numpy as np

from ..coco_files import Results
from ..coco_files.gaps import require_small_gap
from ..errors import InputError


class Coverage(NamedTuple):
    has: np.ndarray  # (files, images) bool: it has a detection there
    has_say: np.ndarray  # (files, images) bool: it has one, or was run there and found nothing


def coverage(
    paths: Sequence[Path], models: Sequence[Results], images: int, missing_images: str | None
) -> Coverage:
    """``missing_images`` is one of ``MISSING_IMAGES``. Without it, a large gap is refused."""
    has = np.array([np.bincount(model.images, minlength=images) > 0 for model in models])
    for index, path in enumerate(paths if missing_images is None else ()):
        others = np.delete(has, index, 0).any(0)
        if has[index].any() and others.any() and not (has[index] & others).any():
            raise InputError(
                f'{path} has no image in common with the other files. Give them the same image '
                'ids or file names, or give --ann, whose images have both'
            )
        missing = np.count_nonzero(others & ~has[index])
        require_small_gap(path, missing, np.count_nonzero(has.any(0)), 'that the files cover')
    return Coverage(has, has if missing_images == 'skip' else np.ones_like(has))
