"""mmcv's deformable convolutions in standard operators. VFNet, TOOD and RepPoints have them."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from typing import Any, Iterator
from unittest import mock

import torch
from mmdet.models import TOODHead
from torch import Tensor
from torch.nn.modules.utils import _pair

from ..core.tensor_ops.control import untraced


def convolved(
    image: Tensor, offset: Tensor, mask: Tensor | None, weight: Tensor, bias: Any, *layout: Any
) -> Tensor:
    """Sample the image where each tap of the kernel lands, and mix them by a 1x1 convolution."""
    stride, padding, dilation = map(_pair, layout[:3])
    groups, parts = layout[3:5]  # of the weights, and of the offsets
    with untraced():
        _, _, tall, wide = weight.shape
        taps, channels = tall * wide, image.shape[1]
    (batch, _, height, width), (rows, columns) = image.shape, offset.shape[2:]
    offset = offset.reshape(batch * parts, taps, 2, rows, columns)
    tap_y = torch.tensor([tap // wide * dilation[0] - padding[0] for tap in range(taps)])
    tap_x = torch.tensor([tap % wide * dilation[1] - padding[1] for tap in range(taps)])
    y = offset[:, :, 0] + (tap_y[:, None, None] + torch.arange(rows)[:, None] * stride[0]).float()
    x = offset[:, :, 1] + (tap_x[:, None, None] + torch.arange(columns) * stride[1]).float()

    # A row for each pixel. What lies outside the image reads the border of zeros.
    pixels = torch.nn.functional.pad(image, (1, 1, 1, 1))
    pixels = pixels.reshape(batch * parts, channels // parts, -1).transpose(1, 2)
    pixels = pixels.reshape(-1, channels // parts)
    first = torch.arange(batch * parts)[:, None, None, None] * (height + 2)
    sampled: Any = 0
    for near_y in (y.floor(), y.floor() + 1):
        for near_x in (x.floor(), x.floor() + 1):
            share = (1 - (y - near_y).abs()) * (1 - (x - near_x).abs())
            share = share if mask is None else share * mask.reshape(share.shape)
            places = (first + _padded(near_y, height)) * (width + 2) + _padded(near_x, width)
            sampled = sampled + pixels.index_select(0, places.reshape(-1)) * share.reshape(-1, 1)
    sampled = sampled.reshape(batch * parts, -1, channels // parts).transpose(1, 2)
    sampled = sampled.reshape(batch, channels * taps, rows, columns)
    return torch.nn.functional.conv2d(
        sampled, weight.flatten(1)[:, :, None, None], bias, groups=groups
    )


def _padded(places: Tensor, side: Any) -> Tensor:
    return torch.min((places + 1).relu(), torch.ones(1) + side).long()


def _unmodulated(image: Tensor, offset: Tensor, weight: Tensor, *layout: Any) -> Tensor:
    defaults = (1, 0, 1, 1, 1)
    return convolved(image, offset, None, weight, None, *layout, *defaults[len(layout) :])


def _layer_forward(layer: Any, image: Tensor, offset: Tensor) -> Tensor:
    """mmcv's own pads a map that is smaller than the kernel, and a trace would pad them all."""
    layout = layer.stride, layer.padding, layer.dilation, layer.groups, layer.deform_groups
    return _unmodulated(image, offset, layer.weight, *layout)


def _tood_forward(head: Any, features: Any, stock: Any = TOODHead.forward) -> Any:
    """TOOD repeats its anchors for each image in a Python loop, which a trace would freeze."""
    anchors, images = head.prior_generator.single_level_grid_priors, features[0].shape[0]

    def for_any_batch(*args: Any, **kwargs: Any) -> Tensor:
        return anchors(*args, **kwargs).repeat(images // int(images), 1)

    with mock.patch.object(head.prior_generator, 'single_level_grid_priors', for_any_batch):
        return stock(head, features)


@contextmanager
def in_standard_operators() -> Iterator[None]:
    stand_ins = {
        'mmcv.ops.DeformConv2d.forward': _layer_forward,
        'mmdet.models.TOODHead.forward': _tood_forward,
        'mmcv.ops.deform_conv.deform_conv2d': _unmodulated,
        'mmcv.ops.modulated_deform_conv.modulated_deform_conv2d': convolved,
        'mmdet.models.dense_heads.tood_head.deform_conv2d': _unmodulated,
    }
    with ExitStack() as stack:
        for name, function in stand_ins.items():
            stack.enter_context(mock.patch(name, function))
        yield
