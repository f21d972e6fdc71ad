"""The inputs on which an exported graph is verified."""

from __future__ import annotations

import itertools
from typing import NamedTuple, Sequence

import torch
from torch import Tensor

#: The height and width added for the last batch. Some necks need multiples of 128.
_EXTRA_SIZE = (128, 256)
#: The fractions of that batch's height and width that its images are resized to.
_STRETCHES = ((0.93, 0.8), (0.72, 0.97))


class Batch(NamedTuple):
    """The graph's inputs. The field names are the ONNX input names."""

    input: Tensor  # (B, 3, H, W), normalised and padded
    img_shape: Tensor  # (B, 2), height and width before padding
    scale_factor: Tensor  # (B, 2), resized width and height over the original ones


def for_verification(
    images: Sequence[Batch], size: Sequence[int] | None, batch: int | None
) -> list[Batch]:
    """Batches of the preprocessed images, and a last one of resized and padded images."""
    batches, count = [], batch or 1
    for start in range(0, len(images), count):
        group = [images[(start + i) % len(images)] for i in range(count)]
        input_size = size or [max(image.input.shape[axis] for image in group) for axis in (2, 3)]
        batches.append(_concatenated([_fitted(image, input_size) for image in group]))
    input_size = size or [
        side + extra for side, extra in zip(batches[0].input.shape[2:], _EXTRA_SIZE)
    ]
    pairs = itertools.islice(zip(*map(itertools.cycle, (images, _STRETCHES))), batch or 2)
    sides = torch.tensor(input_size)
    return [
        *batches,
        _concatenated(
            [_resized(image, sides * torch.tensor(stretch), input_size) for image, stretch in pairs]
        ),
    ]


def _concatenated(images: Sequence[Batch]) -> Batch:
    return Batch(*map(torch.cat, zip(*images)))


def _fitted(image: Batch, input_size: Sequence[int]) -> Batch:
    if list(image.input.shape[2:]) == list(input_size):
        return image
    ratio = (torch.tensor(input_size) / image.img_shape[0]).min().clamp(max=1)
    return _resized(image, image.img_shape[0] * ratio, input_size)


def _resized(image: Batch, shape: Tensor, input_size: Sequence[int]) -> Batch:
    (height, width), shape = image.img_shape[0].long().tolist(), shape.floor().clamp(min=1)
    pixels, (new_height, new_width) = image.input[:, :, :height, :width], shape.long().tolist()
    pixels = torch.nn.functional.interpolate(pixels, (new_height, new_width), mode='bilinear')
    pixels = torch.nn.functional.pad(
        pixels, (0, input_size[1] - new_width, 0, input_size[0] - new_height)
    )
    return Batch(pixels, shape[None], image.scale_factor * (shape / image.img_shape).flip(1))
