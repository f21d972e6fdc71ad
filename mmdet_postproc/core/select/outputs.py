"""A head's output maps."""

from __future__ import annotations

from typing import Callable, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor

from ...errors import InputError

# On the CPU torch rounds the last few values of a tensor differently from the rest. Padding to a
# multiple of this gives equal logits equal scores, and the same scores as a whole map gets.
BLOCK = 64
CPU = torch.device('cpu')


class Field(NamedTuple):
    """One output of a head: for each level a map (batch, priors per cell * channels, H, W)."""

    levels: Sequence[Tensor]
    #: Which of each prior's channels belong to this output.
    window: slice = slice(None)

    def grid(self, level: int, anchors: int) -> Tensor:
        """A view (batch, H * W, anchors, channels) of one level."""
        values = self.levels[level].detach()
        batch, channels, height, width = values.shape
        values = values.reshape(batch, anchors, channels // anchors, height * width)
        return values[:, :, self.window].permute(0, 3, 1, 2)


class Outputs(NamedTuple):
    """The raw outputs of a head for one batch."""

    #: The class logits or scores.
    cls: Field
    #: The box predictions, not yet decoded.
    preds: Field
    #: The centerness, IoU or objectness, with one channel for each prior.
    factor: Field | None
    #: The number of channels of one prior in ``cls``, including those outside its window.
    cls_channels: int
    #: 'sigmoid', 'softmax' (the background comes last), 'none' (``cls`` and ``factor`` hold scores
    #: already), or a function from rows of logits to rows of scores.
    activation: str | Callable[[Tensor], Tensor] = 'sigmoid'
    #: How many of that function's columns are classes.
    classes: int | None = None
    #: (batch, priors, classes, k): class-specific box predictions, for outputs of one level. Those
    #: of the selected class are appended to ``preds``.
    by_label: Tensor | None = None

    def anchors(self, level: int) -> int:
        """The number of priors in each cell of a level."""
        return self.cls.levels[level].shape[1] // self.cls_channels

    def scores_of(self, logits: Tensor) -> Tensor:
        """The scores of every class, from the class channels of some priors in the last axis."""
        logits = logits.detach().float()
        if callable(self.activation):
            return self.activation(logits)[..., : self.classes]
        if self.activation == 'softmax':
            return logits.softmax(-1)[..., :-1]
        return sigmoid(logits) if self.activation == 'sigmoid' else logits

    def check(self, images: int) -> None:
        """Raise ``InputError`` unless the maps match each other and hold enough images."""

        def describe(field: Field) -> list[tuple]:
            return [(m.dim(), len(m) >= images, m.shape[2:], m.device) for m in field.levels]

        expected = [(4, True, m.shape[2:], self.cls.levels[0].device) for m in self.cls.levels]
        fields = [field for field in self[:3] if isinstance(field, Field)]
        if all(describe(field) == expected for field in fields):
            anchors = [self.anchors(level) for level in range(len(expected))]
            widths = [
                {m.shape[1] / max(count, 1) for m, count in zip(field.levels, anchors)}
                for field in fields
            ]
            same_widths = all(len(width) == 1 and max(width).is_integer() for width in widths)
            one_factor = (
                self.factor is None or len(range(int(max(widths[2])))[self.factor.window]) == 1
            )
            if all(anchors) and same_widths and one_factor and widths[0] == {self.cls_channels}:
                return
        raise InputError(
            f"the head's outputs do not fit {images} image(s), {self.cls_channels} class channels "
            f'and each other: {[[tuple(m.shape) for m in field.levels] for field in fields]}'
        )

    def scores_lie_in_unit_range(self) -> bool:
        """Whether all class values and factors are within 0..1."""
        self.check(0)
        grids = [
            field.grid(level, self.anchors(level))
            for field in (self.cls, self.factor)
            if field is not None
            for level in range(len(field.levels))
        ]
        in_range = [(grid.amin() >= 0) & (grid.amax() <= 1) for grid in grids if grid.numel()]
        return not in_range or bool(torch.stack(in_range).all())

    def separate_maps(self) -> list[list[Tensor]]:
        """The class, box and factor maps as ordinary tensors, without the other channels."""

        def extract(field: Field, level: int) -> Tensor:
            grid = field.grid(level, self.anchors(level))
            return (
                grid.permute(0, 2, 3, 1).flatten(1, 2).unflatten(2, field.levels[level].shape[2:])
            )

        fields = (field for field in self[:3] if isinstance(field, Field))
        return [[extract(field, level) for level in range(len(field.levels))] for field in fields]

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Outputs:
        """A copy with ``function`` applied to every tensor."""

        def map_field(field: Field) -> Field:
            return Field([function(level.detach()) for level in field.levels], field.window)

        return self._replace(
            cls=map_field(self.cls),
            preds=map_field(self.preds),
            factor=self.factor and map_field(self.factor),
            by_label=None if self.by_label is None else function(self.by_label.detach()),
        )


def sigmoid(logits: Tensor) -> Tensor:
    """A sigmoid whose rounding does not depend on a value's position. See ``BLOCK``."""
    if logits.device != CPU:
        return logits.sigmoid()
    size = logits.numel()
    padded = torch.constant_pad_nd(logits.reshape(-1), (0, -size % BLOCK))
    return padded.sigmoid()[:size].view(logits.shape)


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to a device without synchronising with it."""
    tensor = torch.from_numpy(array)
    return tensor if device == CPU else tensor.to(device, non_blocking=device.type == 'cuda')
