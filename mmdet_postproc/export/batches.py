"""The inputs on which a graph is checked."""

from __future__ import annotations

import itertools
from typing import NamedTuple, Sequence

import torch
from torch import Tensor

#: How much larger the second input is. Some necks need multiples of 128.
_GROWTH = (128, 256)
#: The shares of that input's height and width that its images are stretched to.
_STRETCHES = ((0.93, 0.8), (0.72, 0.97))


class Batch(NamedTuple):
    """The graph's inputs, under their names."""

    input: Tensor
    img_shape: Tensor
    scale_factor: Tensor


def for_check(
    pictures: Sequence[Batch], size: Sequence[int] | None, batch: int | None
) -> list[Batch]:
    """Each picture as its config prepares it, and then some at another size in one batch."""
    batches, count = [], batch or 1
    for start in range(0, len(pictures), count):
        group = [pictures[(start + i) % len(pictures)] for i in range(count)]
        frame = size or [max(picture.input.shape[axis] for picture in group) for axis in (2, 3)]
        batches.append(_joined([_fitted(picture, frame) for picture in group]))
    frame = size or [side + more for side, more in zip(batches[0].input.shape[2:], _GROWTH)]
    pairs = itertools.islice(zip(*map(itertools.cycle, (pictures, _STRETCHES))), batch or 2)
    sides = torch.tensor(frame)
    return [*batches, _joined([_resized(p, sides * torch.tensor(s), frame) for p, s in pairs])]


def _joined(pictures: Sequence[Batch]) -> Batch:
    return Batch(*map(torch.cat, zip(*pictures)))


def _fitted(picture: Batch, frame: Sequence[int]) -> Batch:
    if list(picture.input.shape[2:]) == list(frame):
        return picture
    ratio = (torch.tensor(frame) / picture.img_shape[0]).min().clamp(max=1)
    return _resized(picture, picture.img_shape[0] * ratio, frame)


def _resized(picture: Batch, shape: Tensor, frame: Sequence[int]) -> Batch:
    (height, width), shape = picture.img_shape[0].long().tolist(), shape.floor().clamp(min=1)
    pixels, (new_height, new_width) = picture.input[:, :, :height, :width], shape.long().tolist()
    pixels = torch.nn.functional.interpolate(pixels, (new_height, new_width), mode='bilinear')
    pixels = torch.nn.functional.pad(pixels, (0, frame[1] - new_width, 0, frame[0] - new_height))
    return Batch(pixels, shape[None], picture.scale_factor * (shape / picture.img_shape).flip(1))
