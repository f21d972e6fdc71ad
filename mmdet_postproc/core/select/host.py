"""The scan on the CPU: a compiled kernel reads the maps' own memory, without a copy."""

from __future__ import annotations

from typing import Iterator

import numpy as np
import torch
from torch import Tensor

from ...errors import InputError
from ..instances import MAX_CANDIDATES, log_non_finite_once
from ..kernels.logit_thresholds import Rule
from ..kernels.scan import scan_image
from ..kernels.simd import BFLOAT16, FLOAT16, FLOAT32
from .outputs import BLOCK, Field, Outputs
from .selected import Selected, refuse_too_many

_DTYPE_CODES = {torch.float32: FLOAT32, torch.float16: FLOAT16, torch.bfloat16: BFLOAT16}
_MAX_PLANS = 256
#: By the maps' shapes, strides and dtypes: the kernel's layout table, and which maps need a copy.
_plans: dict[tuple[object, ...], tuple[np.ndarray, list[int]]] = {}


def scan_on_host(outputs: Outputs, rule: Rule, images: int) -> Iterator[Selected]:
    """Yield each image's candidates under ``rule``, from maps on the CPU."""
    maps: list[Tensor] = []
    parts: list[object] = [outputs.cls_channels, images]
    for field in filter(None, (outputs.cls, outputs.preds, outputs.factor)):
        maps += field.levels
        parts += len(field.levels), field.window.start, field.window.stop
    for m in maps:
        parts += m.shape, m.stride(), m.dtype, m.device
    description = tuple(parts)
    plan = _plans.get(description)
    if plan is None:
        outputs.check(images)
        if len(_plans) >= _MAX_PLANS:
            _plans.clear()
        plan = _plans[description] = _plan(outputs)
    layouts, to_copy = plan
    for row in to_copy:
        maps[row] = maps[row].detach().float().contiguous()
    addresses = [m.data_ptr() for m in maps]  # `maps` keeps this memory alive
    if 0 in addresses and any(m.numel() for m, address in zip(maps, addresses) if not address):
        raise InputError("the head's outputs hold no data")
    addresses += addresses[: len(layouts) - len(maps)]  # for the factor maps, if there are none
    table, rule_fields = np.array(addresses, np.int64), tuple(rule)
    for image in range(images):
        places, values, preds, nan_count = scan_image(
            layouts, table, image, rule_fields, MAX_CANDIDATES, BLOCK
        )
        if nan_count < 0:
            refuse_too_many()
        if nan_count:
            log_non_finite_once()
        if outputs.by_label is not None:
            preds = np.concatenate(
                (preds, _class_specific_preds(outputs.by_label[image], places)), 1
            )
        yield Selected.from_scan(
            places, values, preds, not rule.activated, outputs.factor is not None
        )


def _class_specific_preds(by_label: Tensor, places: np.ndarray) -> np.ndarray:
    pairs = torch.from_numpy(places[:, 1] * by_label.shape[1] + places[:, 2])
    return by_label.detach().flatten(0, 1).index_select(0, pairs).float().numpy()


def _plan(outputs: Outputs) -> tuple[np.ndarray, list[int]]:
    """The ``layouts`` of ``scan_image``, and the rows whose maps it cannot read in place."""
    # Without factor maps the class maps fill their rows of the table, with a size of 0.
    fields = [outputs.cls, outputs.preds, outputs.factor or Field(outputs.cls.levels, slice(0))]
    layouts: list[tuple] = []
    to_copy = []
    for field in fields:
        for level, tensor in enumerate(field.levels):
            if _is_readable(tensor):
                dtype_code, size, channels_first = (
                    _DTYPE_CODES[tensor.dtype],
                    tensor.element_size(),
                    tensor.is_contiguous(),
                )
            else:
                dtype_code, size, channels_first = FLOAT32, 4, True
                if field.window != slice(0):
                    to_copy.append(len(layouts))
            channels, cells = tensor.shape[1], tensor.shape[2] * tensor.shape[3]
            anchors = outputs.anchors(level)
            width = channels // anchors
            first, stop, _ = field.window.indices(width)
            image_bytes = channels * cells * size
            batch_bytes = tensor.numel() * size if stop > first else 0
            numbers = (dtype_code, channels_first, cells, anchors, width, first, stop - first)
            layouts.append((*numbers, image_bytes, batch_bytes))
    return np.array(layouts, np.int64), to_copy


def _is_readable(tensor: Tensor) -> bool:
    is_dense = tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)
    return is_dense and tensor.dtype in _DTYPE_CODES
