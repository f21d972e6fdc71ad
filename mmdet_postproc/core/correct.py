"""``postproc.box_correction``: moving each side of a box by a share of its width or height."""

from __future__ import annotations

import numpy as np

#: The largest share. Two sides that both move inwards by it meet, and do not cross.
MOST_SHARE = 0.5


def extents(boxes: np.ndarray) -> np.ndarray:
    """What a share is of, for each of the four sides: width, height, width, height."""
    sizes = boxes[:, 2:] - boxes[:, :2]
    return np.concatenate((sizes, sizes), 1)


def corrected(
    boxes: np.ndarray, labels: np.ndarray, shares: np.ndarray, image_size: np.ndarray | None
) -> np.ndarray:
    """No side is moved out of the image, and one that was outside gets no farther.

    ``shares`` has a row for each class, or one for all.
    """
    moved = boxes + (shares[labels] if len(shares) > 1 else shares) * extents(boxes)
    moved = np.maximum(moved, np.minimum(boxes, 0))
    if image_size is None:
        return moved
    return np.minimum(moved, np.maximum(boxes, np.concatenate((image_size, image_size))))
