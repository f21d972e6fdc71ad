"""mmdet 3's box types: a plain tensor, ``HorizontalBoxes``, or another ``BaseBoxes``."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np
import torch
from mmdet.structures.bbox import BaseBoxes, get_box_tensor, get_box_wh, scale_boxes
from torch import Tensor

from ...core.select.outputs import upload
from ..convert import to_host


def rescaled(
    boxes: Any, meta: Mapping[str, Any] | None, rescale: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """The boxes as an array, and their widths and heights unless they are upright."""
    scale = None
    if rescale:
        if meta is None or meta.get('scale_factor') is None:
            raise ValueError("rescale=True needs the image's scale_factor in its meta")
        scale = [1 / factor for factor in meta['scale_factor']]
    if isinstance(boxes, Tensor) and boxes.shape[1] == 4:
        array = to_host(boxes)
        return array if scale is None else array * np.array(scale * 2, np.float32), None
    boxes = boxes.detach().to('cpu', torch.float32).clone()
    if scale is not None:
        boxes = scale_boxes(boxes, scale)
    return to_host(get_box_tensor(boxes)), to_host(torch.stack(get_box_wh(boxes), 1))


def like(original: Any, array: np.ndarray, device: torch.device) -> Any:
    tensor = upload(array, device)
    return type(original)(tensor, clone=False) if isinstance(original, BaseBoxes) else tensor
