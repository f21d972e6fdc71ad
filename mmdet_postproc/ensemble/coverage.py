"""Which images each file covers. A result file does not list the images where it found nothing."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple, Sequence

import numpy as np

from ..coco_files import Results
from ..errors import InputError

# A file was not run on the images that it lacks if they are at least this many and this share,
_LEAST_IMAGES, _LEAST_SHARE = 5, 0.1
# and if the other files are about as sure of an object there as in the images that it has.
_AS_SURE = 0.8


class Coverage(NamedTuple):
    has: np.ndarray  # (files, images) bool: it has a detection there
    has_say: np.ndarray  # (files, images) bool: it has one, or looked and found nothing


def coverage(paths: Sequence[Path], models: Sequence[Results], images: int) -> Coverage:
    """Refuses a file that shares no image with the others."""
    best = np.full((len(models), images), -1.0)
    for own, model in zip(best, models):
        np.fmax.at(own, model.images, model.scores.clip(0, 1))
    has = best >= 0
    has_say = np.ones_like(has)
    for index, path in enumerate(paths):
        others = np.delete(best, index, 0).max(0, initial=-1)
        shared, lacking = others[has[index] & (others >= 0)], others[~has[index] & (others >= 0)]
        if has[index].any() and len(lacking) and not len(shared):
            raise InputError(
                f'{path} has no image in common with the other files: they must be results for '
                'the same images, with the same image ids'
            )
        is_many = len(lacking) >= max(_LEAST_IMAGES, _LEAST_SHARE * (len(lacking) + len(shared)))
        if is_many and (not len(shared) or lacking.mean() >= _AS_SURE * shared.mean()):
            has_say[index] = has[index]
    return Coverage(has, has_say)
