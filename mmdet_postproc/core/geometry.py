"""How the coordinates of some boxes relate to the original image."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Tuple

import numpy as np

from ..errors import InputError

#: A value for x and one for y, such as a width and a height.
Pair = Tuple[float, float]
_NO_SCALE = (1.0, 1.0)


class Geometry(NamedTuple):
    """The steps from the original image to the boxes' frame: crop, flip, and then resize.

    The default is the frame of the original image itself, of unknown size.
    """

    #: Width and height of the original image.
    original_size: Pair | None = None
    #: The resize factor from the original image to the boxes' frame.
    scale: Pair = _NO_SCALE
    #: For each axis that was flipped, the length of the flipped region in original pixels. It
    #: includes any padding that was added before the flip.
    flipped_extent: tuple[float | None, float | None] = (None, None)
    #: The top left corner of the crop, such as a tile, in the original image.
    offset: Pair = (0.0, 0.0)

    @classmethod
    def from_meta(cls, meta: Mapping[str, Any], rescaled: bool) -> Geometry:
        """Build from one of mmdet's image metas. A flip in the meta is left to the caller.

        Args:
            meta: ``ori_shape``, ``img_shape`` and ``scale_factor`` are read if present.
            rescaled: Whether the boxes are in the original image's pixels instead of the input's.
        """
        shape, factor = meta.get('ori_shape'), meta.get('scale_factor')
        scale = _NO_SCALE if factor is None else _pair(factor)
        size = None
        if shape is not None and (rescaled or factor is not None):
            size = shape[1], shape[0]
        elif meta.get('img_shape') is not None:  # on mmdet 3 this would include padding
            size = meta['img_shape'][1] / scale[0], meta['img_shape'][0] / scale[1]
        return cls(size, _NO_SCALE if rescaled else scale)

    @property
    def is_original(self) -> bool:
        """Whether the boxes are in the original image's coordinates already."""
        return self == Geometry(self.original_size)

    @property
    def image_size(self) -> np.ndarray | None:
        """(2,) float32: the image's width and height in the boxes' pixels, without padding."""
        if self.original_size is None:
            return None
        return np.float32(self.original_size) * np.float32(self.scale)

    def to_original(self, boxes: np.ndarray) -> np.ndarray:
        """Map (n, 4) float32 boxes x1, y1, x2, y2 to the original image's coordinates."""
        if boxes.shape[1] != 4:
            raise InputError(f'only upright boxes can be mapped back, not {boxes.shape[1]} numbers')
        mapped = boxes / np.float32(self.scale * 2)
        for axis, extent in enumerate(self.flipped_extent):
            if extent is not None:
                mapped[:, [axis, axis + 2]] = np.float32(extent) - mapped[:, [axis + 2, axis]]
        return mapped + np.float32(self.offset * 2)


def _pair(factor: float | np.ndarray | tuple[float, ...]) -> Pair:
    if isinstance(factor, (int, float, np.number)):
        return float(factor), float(factor)
    return float(factor[0]), float(factor[1])
