"""Distinguishing normalised boxes from boxes in pixels, robustly against outliers."""

from __future__ import annotations

from typing import Mapping

import numpy as np

from ..errors import InputError

# Normalised boxes may extend a little past 0..1, and no image is this small in pixels.
NORMALISED_UP_TO = 1.5
_SURELY_PIXELS_FROM = 8.0


def are_normalised(corners: Mapping[str, np.ndarray]) -> bool:
    """Whether the majority of the coordinates are normalised.

    Zeros and boxes without area are ignored, since they look the same in either unit.

    Args:
        corners: The (n, 4) boxes of each source, by a name for the error message.

    Raises:
        InputError: If one source is normalised and another is in pixels.
    """
    small = total = 0
    normalised, in_pixels = [], []
    for name, boxes in corners.items():
        has_area = (boxes[:, 0] != boxes[:, 2]) & (boxes[:, 1] != boxes[:, 3])
        sizes = np.abs(boxes if has_area.all() else boxes[has_area])
        count = np.count_nonzero(sizes > 0)
        small_in_source = count - np.count_nonzero(sizes > NORMALISED_UP_TO)
        if 2 * small_in_source > count:
            normalised.append(name)
        elif 2 * np.count_nonzero(sizes >= _SURELY_PIXELS_FROM) > count:
            in_pixels.append(name)
        small, total = small + small_in_source, total + count
    if normalised and in_pixels:
        raise InputError(
            f'the boxes of {normalised[0]} are normalised to 0..1, but those of {in_pixels[0]} are '
            'in pixels: bring them to one unit'
        )
    return 2 * small > total
