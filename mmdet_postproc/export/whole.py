"""The network and its post-processing as one module with the graph's inputs and outputs."""

from __future__ import annotations

from typing import Callable
from unittest import mock

import torch
from torch import Tensor

from ..core.tensor_ops.control import as_in_inference
from ..errors import InputError
from ..heads.hooks import BATCH, PREDICT
from ..heads.tracing.batch import Frames, Padded
from ..heads.tracing.route import FRAMES
from .batches import Batch
from .compat import head_result, meta_of
from .deformable import in_standard_operators
from .onnx_file import OUTPUTS, to_onnx


class ExportWrapper(torch.nn.Module):
    def __init__(self, detector: torch.nn.Module) -> None:
        super().__init__()
        self.detector = detector

    def forward(
        self, images: Tensor, img_shape: Tensor, scale_factor: Tensor
    ) -> tuple[Tensor, Tensor]:
        features = self.detector.extract_feat(images)
        _inject_padding_mask(features[0], features[-1], mask=_padding_mask(images, img_shape))
        meta = {
            **meta_of((1, 1), (1, 1), images.shape[2:]),
            FRAMES: Frames(img_shape, scale_factor),
        }
        result = head_result(self.detector, features, [meta] * len(images))
        if not isinstance(result, Padded):
            raise InputError(
                f'cannot export {type(self.detector.bbox_head).__name__}: its own {PREDICT} or '
                f'{BATCH} must return what super() returns, unchanged'
            )
        # The exporter drops an input that no output depends on, such as img_shape on YOLOX.
        return result.dets + 0 * img_shape.sum(), result.labels


def _padding_mask(images: Tensor, img_shape: Tensor) -> Tensor:
    """(batch, H, W): 1 outside each image, and 0 inside."""
    rows, columns = (torch.arange(side).float() for side in images.shape[2:])
    return ((rows[:, None] >= img_shape[:, :1, None]) | (columns >= img_shape[:, 1:, None])).float()


def _inject_padding_mask(*features: Tensor, mask: Tensor) -> None:
    """Make ``feature.new_ones`` return the padding mask.

    Query detectors create their mask with ``new_ones`` and zero each image's area in a Python loop,
    which a trace would freeze. With the dummy 1x1 ``img_shape`` they only zero a pixel that is
    already zero.
    """
    for feature in features:
        ones = feature.new_ones

        def mask_or_ones(
            *size: object, ones: Callable[..., Tensor] = ones, **kwargs: object
        ) -> Tensor:
            is_mask = len(size) == 1 and isinstance(size[0], tuple) and len(size[0]) == 3
            return mask.clone() if is_mask else ones(*size, **kwargs)

        feature.new_ones = mask_or_ones


def _squeezed(tensor: Tensor, *dim: int, **kwargs: int) -> Tensor:
    """After a ``squeeze``, torch 1.11 takes the padding mask's traced size for a constant."""
    if tensor.dtype == torch.bool and tensor.dim() == 4 and dim == (1,) and tensor.shape[1] == 1:
        return tensor[:, 0]
    return torch.squeeze(tensor, *dim, **kwargs)


def traced_detector(
    detector: torch.nn.Module, example: Batch, dynamic_size: bool, dynamic_batch: bool, opset: int
) -> bytes:
    """Trace the detector on ``example``, and return the serialised ONNX model."""
    axes = {name: {0: 'batch'} if dynamic_batch else {} for name in (*Batch._fields, *OUTPUTS)}
    axes['input'].update({2: 'height', 3: 'width'} if dynamic_size else {})
    for name in OUTPUTS:
        axes[name][1] = 'detections'
    with as_in_inference(), in_standard_operators(), mock.patch('torch.Tensor.squeeze', _squeezed):
        return to_onnx(ExportWrapper(detector), example._asdict(), axes, opset)
