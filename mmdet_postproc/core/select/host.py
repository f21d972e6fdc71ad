"""The scan on the CPU: the maps' own memory goes to a compiled kernel, without a copy."""

from __future__ import annotations

from typing import Iterator

import numpy as np
import torch

from ..candidates import MAX_CANDIDATES, log_non_finite_once
from ..kernels.scan import Rule, scan_level
from ..kernels.simd import BFLOAT16, FLOAT16, FLOAT32
from .outputs import Field, Outputs, Survivors, refuse_survivors

_KINDS = {torch.float32: FLOAT32, torch.float16: FLOAT16, torch.bfloat16: BFLOAT16}
_NO_BYTES, _NO_LAYOUT = np.zeros(0, np.uint8), (FLOAT32, True, 0, 1, 0, 0, 0)


def _memory(field: Field, level: int, anchors: int) -> tuple[np.ndarray, tuple]:
    """Each image's bytes, and the other fields of ``kernels.scan.Map``."""
    tensor = field.levels[level]
    if tensor.requires_grad:
        tensor = tensor.detach()
    kind = _KINDS.get(tensor.dtype)
    if kind is None:
        tensor, kind = tensor.float(), FLOAT32
    array = (tensor.view(torch.int16) if kind == BFLOAT16 else tensor).numpy()
    batch, channels, height, width = array.shape
    planar = array.flags.c_contiguous
    if not planar:
        channels_last = array.transpose(0, 2, 3, 1)
        planar = not channels_last.flags.c_contiguous
        array = np.ascontiguousarray(array) if planar else channels_last
    per_prior = channels // anchors
    first, stop, _ = field.window.indices(per_prior)
    layout = (kind, planar, height * width, anchors, per_prior, first, stop - first)
    return array.reshape(batch, channels * height * width).view(np.uint8), layout


def scan_on_host(outputs: Outputs, rule: Rule, images: int) -> Iterator[Survivors]:
    levels, rule_fields = [], tuple(rule)
    for level in range(len(outputs.cls.levels)):
        anchors = outputs.anchors(level)
        factor = ([_NO_BYTES] * images, _NO_LAYOUT)
        levels.append((
            *_memory(outputs.cls, level, anchors),
            *(factor if outputs.factor is None else _memory(outputs.factor, level, anchors)),
            *_memory(outputs.preds, level, anchors),
        ))  # fmt: skip
    for image in range(images):
        places, values, room = [], [], MAX_CANDIDATES
        for level, (cls, cls_at, factors, factors_at, preds, preds_at) in enumerate(levels):
            level_places, level_values, nans = scan_level(
                cls[image], cls_at, factors[image], factors_at, preds[image], preds_at,
                rule_fields, level, room,
            )  # fmt: skip
            if nans < 0:
                refuse_survivors()
            if nans:
                log_non_finite_once()
            places.append(level_places)
            values.append(level_values)
            room -= len(level_places)
        yield Survivors(np.concatenate(places), np.concatenate(values))
