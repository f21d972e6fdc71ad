"""The suppression methods that are handed to mmcv, which is imported only when one runs."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import numpy as np

from ....errors import OptionError
from ...registry import MMCV_SUPPRESSIONS, SUPPRESSIONS, SuppressionFunction

if TYPE_CHECKING:
    import torch


def _signature(
    boxes: np.ndarray, scores: np.ndarray, iou_threshold: float, clockwise: bool = True
) -> None:
    """The keys that these methods take."""


def _method(name: str) -> SuppressionFunction:
    @functools.wraps(_signature)
    def suppress(
        boxes: np.ndarray,
        scores: np.ndarray,
        groups: np.ndarray,
        device: str | torch.device,
        **keys: object,
    ) -> tuple[np.ndarray, np.ndarray]:
        import mmcv.ops
        import torch

        columns = 5 if name == 'nms_rotated' else 8
        if not hasattr(mmcv.ops, name) or boxes.shape[1] != columns:
            raise OptionError(
                f'nms.type={name!r} needs an mmcv that has it, and boxes of {columns} numbers; '
                f'this is mmcv {mmcv.__version__}, and the boxes have {boxes.shape[1]}'
            )
        tensors = (torch.tensor(array, device=device) for array in (boxes, scores, groups))
        dets, keep = mmcv.ops.batched_nms(*tensors, dict(type=name, **keys))
        return keep.cpu().numpy(), dets[:, -1].cpu().numpy()

    return suppress


def register() -> None:
    SUPPRESSIONS.update({name: _method(name) for name in MMCV_SUPPRESSIONS})
