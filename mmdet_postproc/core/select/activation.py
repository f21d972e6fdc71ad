"""Activations that need all of a prior's channels."""

from __future__ import annotations

import math

import torch

from .outputs import Field, Outputs, sigmoid


def activate_outputs(outputs: Outputs, threshold: float) -> Outputs:
    """The outputs with scores in place of logits, for activations that need a prior's whole row.

    A score that cannot exceed ``threshold`` may come out as 0.
    """
    if outputs.activation == 'softmax' and threshold <= 0 and _has_plain_rows(outputs):
        # The background's channel stays outside the window, since leaving it out would take a copy.
        scores = outputs.cls.levels[0].transpose(1, 3).softmax(3, torch.float32).transpose(1, 3)
        return Outputs(
            Field([scores], slice(-1)), outputs.preds, None, outputs.cls_channels, 'none'
        )
    outputs.check(0)
    maps = []
    for level, logits in enumerate(outputs.cls.levels):
        grid = outputs.cls.grid(level, outputs.anchors(level))
        if outputs.activation == 'softmax' and 0 < threshold < 1:
            # A class's softmax score is at most sigmoid(its logit - the background logit).
            by_channel = grid.permute(0, 2, 3, 1)
            margin = by_channel[:, :, :-1].amax(2).float() - by_channel[:, :, -1]
            is_below = margin < math.log(threshold / (1 - threshold * 0.999)) - 0.01
            may_pass = (~is_below).permute(0, 2, 1).nonzero(as_tuple=True)
            scores = torch.zeros(*grid.shape[:3], grid.shape[3] - 1)
            scores[may_pass] = outputs.scores_of(grid[may_pass])
        else:
            scores = outputs.scores_of(grid.flatten(0, 2))
        batch, _, height, width = logits.shape
        channels = scores.shape[-1]
        per_cell = outputs.anchors(level) * channels
        maps.append(scores.reshape(batch, height, width, per_cell).permute(0, 3, 1, 2))
    factor = outputs.factor and Field([sigmoid(m.detach().float()) for m in outputs.factor.levels])
    return Outputs(Field(maps), outputs.preds, factor, channels, 'none')


def _has_plain_rows(outputs: Outputs) -> bool:
    """Whether there is one class map with a row for each prior, as a query head has."""
    (first, *others), window = outputs.cls
    is_single_map = not others and outputs.factor is None and window == slice(None)
    return is_single_map and first.shape[1::2] == (outputs.cls_channels, 1)
