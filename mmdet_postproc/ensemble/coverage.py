"""Which images each file covers. A results file omits the images without detections."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple, Sequence

import numpy as np

from ..coco_files import Results
from ..coco_files.gaps import require_small_gap
from ..errors import InputError


class Coverage(NamedTuple):
    has_detections: np.ndarray  # (files, images) bool
    was_run: np.ndarray  # (files, images) bool: whether the file takes part in the image's fusion


def coverage(
    paths: Sequence[Path], models: Sequence[Results], images: int, missing_images: str | None
) -> Coverage:
    """``missing_images`` is one of ``MISSING_IMAGES``. With None, a large gap is an error."""
    has_detections = np.array([np.bincount(model.images, minlength=images) > 0 for model in models])
    for index, path in enumerate(paths if missing_images is None else ()):
        others = np.delete(has_detections, index, 0).any(0)
        if (
            has_detections[index].any()
            and others.any()
            and not (has_detections[index] & others).any()
        ):
            raise InputError(
                f'{path} has no image in common with the other files. Give them the same image '
                'ids or file names, or give --ann, whose images have both'
            )
        missing = np.count_nonzero(others & ~has_detections[index])
        require_small_gap(
            path, missing, np.count_nonzero(has_detections.any(0)), 'that the files cover'
        )
    return Coverage(
        has_detections, has_detections if missing_images == 'skip' else np.ones_like(has_detections)
    )
