"""mmcv's deformable convolutions in standard ONNX operators, for VFNet, TOOD and RepPoints."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Iterator, Sequence
from unittest import mock

import torch
from mmdet.models import TOODHead
from torch import Tensor
from torch.nn.modules.utils import _pair

from ..core.tensor_ops.control import untraced


def convolved(
    image: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    *conv_args: Any,
) -> Tensor:
    """Deformable convolution as bilinear sampling at each kernel tap and a 1x1 convolution.

    ``conv_args`` are mmcv's: stride, padding, dilation, groups and deform_groups.
    """
    stride, padding, dilation = map(_pair, conv_args[:3])
    groups, deform_groups = conv_args[3:5]
    with untraced():
        _, _, kernel_height, kernel_width = weight.shape
        taps, channels = kernel_height * kernel_width, image.shape[1]
    (batch, _, height, width), (rows, columns) = image.shape, offset.shape[2:]
    offset = offset.reshape(batch * deform_groups, taps, 2, rows, columns)
    tap_y = torch.tensor([tap // kernel_width * dilation[0] - padding[0] for tap in range(taps)])
    tap_x = torch.tensor([tap % kernel_width * dilation[1] - padding[1] for tap in range(taps)])
    y = offset[:, :, 0] + (tap_y[:, None, None] + torch.arange(rows)[:, None] * stride[0]).float()
    x = offset[:, :, 1] + (tap_x[:, None, None] + torch.arange(columns) * stride[1]).float()

    # One row for each pixel. Samples outside the image read the zero border.
    pixels = torch.nn.functional.pad(image, (1, 1, 1, 1))
    pixels = pixels.reshape(batch * deform_groups, channels // deform_groups, -1).transpose(1, 2)
    pixels = pixels.reshape(-1, channels // deform_groups)
    row_offset = torch.arange(batch * deform_groups)[:, None, None, None] * (height + 2)
    sampled: Any = 0
    for corner_y in (y.floor(), y.floor() + 1):
        for corner_x in (x.floor(), x.floor() + 1):
            coefficient = (1 - (y - corner_y).abs()) * (1 - (x - corner_x).abs())
            coefficient = (
                coefficient if mask is None else coefficient * mask.reshape(coefficient.shape)
            )
            indices = (row_offset + _padded_index(corner_y, height)) * (width + 2) + _padded_index(
                corner_x, width
            )
            sampled = sampled + pixels.index_select(0, indices.reshape(-1)) * coefficient.reshape(
                -1, 1
            )
    sampled = sampled.reshape(batch * deform_groups, -1, channels // deform_groups).transpose(1, 2)
    sampled = sampled.reshape(batch, channels * taps, rows, columns)
    return torch.nn.functional.conv2d(
        sampled, weight.flatten(1)[:, :, None, None], bias, groups=groups
    )


def _padded_index(indices: Tensor, side: int | Tensor) -> Tensor:
    return torch.min((indices + 1).relu(), torch.ones(1) + side).long()


def _unmodulated(image: Tensor, offset: Tensor, weight: Tensor, *conv_args: Any) -> Tensor:
    defaults = (1, 0, 1, 1, 1)
    return convolved(image, offset, None, weight, None, *conv_args, *defaults[len(conv_args) :])


def _layer_forward(layer: torch.nn.Module, image: Tensor, offset: Tensor) -> Tensor:
    """mmcv's ``forward`` pads maps smaller than the kernel, a branch that a trace would freeze."""
    conv_args = layer.stride, layer.padding, layer.dilation, layer.groups, layer.deform_groups
    return _unmodulated(image, offset, layer.weight, *conv_args)


def _tood_forward(
    head: TOODHead, features: Sequence[Tensor], stock: Callable[..., tuple] = TOODHead.forward
) -> tuple:
    """TOOD repeats its anchors for each image in a Python loop, which a trace would freeze."""
    anchors, images = head.prior_generator.single_level_grid_priors, features[0].shape[0]

    def for_any_batch(*args: object, **kwargs: object) -> Tensor:
        return anchors(*args, **kwargs).repeat(images // int(images), 1)

    with mock.patch.object(head.prior_generator, 'single_level_grid_priors', for_any_batch):
        return stock(head, features)


@contextmanager
def in_standard_operators() -> Iterator[None]:
    """Temporarily replace mmcv's deformable convolutions with the traceable ones above."""
    replacements = {
        'mmcv.ops.DeformConv2d.forward': _layer_forward,
        'mmdet.models.TOODHead.forward': _tood_forward,
        'mmcv.ops.deform_conv.deform_conv2d': _unmodulated,
        'mmcv.ops.modulated_deform_conv.modulated_deform_conv2d': convolved,
        'mmdet.models.dense_heads.tood_head.deform_conv2d': _unmodulated,
    }
    with ExitStack() as stack:
        for name, function in replacements.items():
            stack.enter_context(mock.patch(name, function))
        yield
