"""Images that a result file lacks. It lists neither those without a detection nor those skipped."""

from __future__ import annotations

from pathlib import Path

from ..errors import InputError

#: What ``--missing-images`` takes: the detector found nothing there, or it was not run there.
MISSING_IMAGES = ('empty', 'skip')
#: From this many missing images, and past this fraction of all, the user must say which it is.
_MIN_LARGE_GAP, _MAX_GAP_FRACTION = 5, 0.25


def require_small_gap(path: Path, missing: int, total: int, which: str) -> None:
    """For a user who has not given ``--missing-images``. ``which`` describes the ``total``."""
    if missing >= _MIN_LARGE_GAP and missing > _MAX_GAP_FRACTION * total:
        raise InputError(
            f'{path} has no detection in {missing:,} of the {total:,} images {which}. Give '
            '--missing-images empty if the detector found nothing there, or --missing-images skip '
            'if it was not run on them'
        )
