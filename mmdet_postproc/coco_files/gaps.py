"""Images missing from a result file: they had no detections, or were never processed."""

from __future__ import annotations

from pathlib import Path

from ..errors import InputError

#: The values of ``--missing-images``: the detector found nothing there, or was not run there.
MISSING_IMAGES = ('empty', 'skip')
#: The option is required if at least this many images, and more than this fraction, are missing.
_MIN_LARGE_GAP, _MAX_GAP_FRACTION = 5, 0.25


def require_small_gap(path: Path, missing: int, total: int, description: str) -> None:
    """Raise if too many images are missing to assume a default for ``--missing-images``."""
    if missing >= _MIN_LARGE_GAP and missing > _MAX_GAP_FRACTION * total:
        raise InputError(
            f'{path} has no detection in {missing:,} of the {total:,} images {description}. '
            'Give --missing-images empty if the detector found nothing there, or '
            '--missing-images skip if it was not run on them'
        )
