"""Moving the results of a batch to the maps' device, in one copy."""

from __future__ import annotations

import itertools
from typing import Mapping, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor

from .fallback import or_on_host
from .joined import level_runs, level_sizes, run_grid
from .outputs import CPU, Field, Outputs, upload
from .selected import Selected

_TYPES = {np.dtype(np.int64): torch.int64, np.dtype(np.float32): torch.float32}


class Rows(NamedTuple):
    """The channels of ``field`` at each selected prior, to be gathered on the device."""

    field: Field
    selected: Selected
    #: Whether they are class logits, to be turned into scores.
    activate: bool = False


def deliver(
    images: Mapping[int, Mapping[str, np.ndarray | Rows]], outputs: Outputs
) -> dict[int, dict[str, Tensor]]:
    """Turn each image's arrays and ``Rows`` into tensors on the device.

    Args:
        images: The named fields of each image, by its index in the batch. All images have the same
            names, and all ``Rows`` of an image have the same ``selected``.
        outputs: The head's outputs, which determine the device.

    Returns:
        The same structure, with a tensor for each field.
    """
    device, first = outputs.cls.levels[0].device, next(iter(images.values()), {})
    if device == CPU and Rows not in map(type, first.values()):
        wrap = torch.from_numpy
        return {
            image: dict(zip(fields, map(wrap, fields.values()))) for image, fields in images.items()
        }
    gathered = {name: value for name, value in first.items() if isinstance(value, Rows)}
    values = [value for fields in images.values() for value in fields.values()]
    if gathered:
        tensors = iter(_separate(_with_rows(images, gathered, outputs), device))
    else:
        tensors = iter(upload_all(values, device))
    return {image: dict(zip(fields, tensors)) for image, fields in images.items()}


def _with_rows(
    images: Mapping[int, Mapping[str, np.ndarray | Rows]],
    gathered: Mapping[str, Rows],
    outputs: Outputs,
) -> list[Tensor]:
    """Every value of every image, as views of tensors that the images share."""
    device = outputs.cls.levels[0].device
    arrays = [v for fields in images.values() for v in fields.values() if not isinstance(v, Rows)]
    selections = {
        image: next(v.selected for v in fields.values() if isinstance(v, Rows))
        for image, fields in images.items()
    }
    runs = [[i] for i in range(len(outputs.cls.levels))] if device == CPU else level_runs(outputs)
    anchors = [outputs.anchors(run[0]) for run in runs]
    places, order, counts = _places(selections, runs, anchors, level_sizes(outputs))
    uploaded, rows = iter(_upload_together([places, order, *arrays], device)), {}
    by_run, inverse_order = next(uploaded).split_with_sizes(counts, 1), next(uploaded)
    used = [i for i, count in enumerate(counts) if count] or [0]
    for name, (field, _, activate) in gathered.items():
        parts = [run_grid(field, runs[i], anchors[i])[by_run[i].unbind()] for i in used]
        values = parts[0] if len(parts) == 1 else torch.cat(parts).index_select(0, inverse_order)
        values = outputs.scores_of(values) if activate else values
        rows[name] = iter(
            values.split_with_sizes([len(selected.scores) for selected in selections.values()])
        )
    return [next(rows.get(name, uploaded)) for fields in images.values() for name in fields]


def _places(
    selections: Mapping[int, Selected], runs: list[list[int]], anchors: list[int], sizes: list[int]
) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """(3, n) image, cell and anchor sorted by run; the inverse permutation; each run's count."""
    images = np.array([*selections], np.int64).repeat(
        [len(selected.scores) for selected in selections.values()]
    )
    levels, priors, _ = np.concatenate([selected.places for selected in selections.values()]).T
    level_table = [
        (i, anchors[i], sum(sizes[run[0] : level])) for i, run in enumerate(runs) for level in run
    ]
    run, per_cell, start = np.array(level_table, np.int64)[levels].T
    order = run.argsort(kind='stable')
    places = np.array((images, *np.divmod(priors + start, per_cell))).take(order, 1)
    return places, order.argsort(), np.bincount(run, minlength=len(runs)).tolist()


def upload_all(arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    """Arrays of int64 or float32 as tensors on the device, after one copy from the host."""
    return _separate(_upload_together(arrays, device), device)


def _upload_together(arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    """Upload the arrays in one copy. Except on the CPU, the tensors are views of one buffer."""
    if device == CPU or not arrays:
        return [*map(torch.from_numpy, arrays)]

    def at_once() -> list[Tensor]:
        # Each starts at a multiple of 8 bytes, so that the buffer can be viewed as either type.
        starts = [0, *itertools.accumulate(-(-array.nbytes // 8) * 8 for array in arrays)]
        buffer = np.zeros(starts[-1] + 8, np.uint8)
        for array, start in zip(arrays, starts):
            buffer[start : start + array.nbytes].view(array.dtype)[:] = array.ravel()
        uploaded = upload(buffer.view(np.int64), device)
        typed = {np_dtype: uploaded.view(dtype) for np_dtype, dtype in _TYPES.items()}
        return [
            typed[array.dtype].narrow(0, start // array.itemsize, array.size).view(array.shape)
            for array, start in zip(arrays, starts)
        ]

    return or_on_host(device, at_once, lambda: [upload(array, device) for array in arrays])


def _separate(views: list[Tensor], device: torch.device) -> list[Tensor]:
    """Copy each view to separate storage, so that saving one result does not save the batch."""

    def one_by_one() -> list[Tensor]:
        return [view if view._base is None else view.clone() for view in views]

    def at_once() -> list[Tensor]:
        # A `_foreach` operation takes one launch if its tensors have one type. Before torch 2.1 it
        # mishandles empty ones on CUDA.
        bits = {i: v.view(torch.int32) for i, v in enumerate(views) if _can_view_as_int32(v)}
        copies = dict(zip(bits, torch._foreach_mul([*bits.values()], 1) if bits else ()))
        return [copies[i].view(v.dtype) if i in bits else v.clone() for i, v in enumerate(views)]

    return one_by_one() if device == CPU else or_on_host(device, at_once, one_by_one)


def _can_view_as_int32(view: Tensor) -> bool:
    return view.numel() > 0 and view.element_size() >= 4 and view.is_contiguous()
