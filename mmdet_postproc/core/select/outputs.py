"""A head's output maps, and what a scan takes from them."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor

from ..candidates import refuse_count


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
    cls: Field
    preds: Field
    factor: Field | None
    #: The channels of one prior in ``cls``, inside the window or not.
    cls_channels: int
    #: ``cls`` and ``factor`` hold scores from 0 to 1. Otherwise they hold logits of a sigmoid.
    activated: bool = False

    def anchors(self, level: int) -> int:
        return self.cls.levels[level].shape[1] // self.cls_channels

    def separate_maps(self) -> list[list[Tensor]]:
        """The class, box and factor maps as ordinary tensors, without the other channels."""

        def alone(field: Field, level: int) -> Tensor:
            grid = field.grid(level, self.anchors(level))
            return (
                grid.permute(0, 2, 3, 1).flatten(1, 2).unflatten(2, field.levels[level].shape[2:])
            )

        fields = (field for field in self[:3] if isinstance(field, Field))
        return [[alone(field, level) for level in range(len(field.levels))] for field in fields]

    def rows(self, field: Field, image: int, places: np.ndarray) -> Tensor:
        """The channels of ``field`` at each (level, prior), on the maps' device."""
        parts, positions = [], []
        for level in range(len(field.levels)):
            positions.append(np.flatnonzero(places[:, 0] == level))
            anchors = self.anchors(level)
            grid = field.grid(level, anchors)[image]
            cell, anchor = upload(
                np.stack(np.divmod(places[positions[-1], 1], anchors)), grid.device
            )
            parts.append(grid[cell, anchor])
        return torch.cat(parts)[upload(np.argsort(np.concatenate(positions)), parts[0].device)]


class Survivors(NamedTuple):
    """What a scan leaves of one image, on the host and in no particular order."""

    places: np.ndarray  # (n, 3) int64: level, prior within the level, label
    values: np.ndarray  # (n, 2 + k) float32: class value, factor, the k box predictions


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Send an array to a device without waiting for that device's queue to drain."""
    tensor = torch.from_numpy(array)
    return tensor if device.type == 'cpu' else tensor.to(device, non_blocking=device.type == 'cuda')


def refuse_survivors() -> None:
    refuse_count('candidates in one image', 'raise score_thr or set nms_pre')
