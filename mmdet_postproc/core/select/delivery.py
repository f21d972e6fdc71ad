"""Bringing the results of a batch to the maps' device, in one copy."""

from __future__ import annotations

import itertools
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor

from .fallback import or_on_host
from .joined import joined, level_runs, level_sizes
from .outputs import CPU, Field, Outputs, upload
from .selected import Selected

_TYPES = {np.dtype(np.int64): torch.int64, np.dtype(np.float32): torch.float32}


class Rows(NamedTuple):
    """The channels of ``field`` at each selected prior. They never leave the device."""

    field: Field
    selected: Selected
    #: Whether they are class logits, to be turned into scores.
    activate: bool = False


def deliver(images: Mapping[int, Mapping[str, Any]], outputs: Outputs) -> dict[int, dict[str, Any]]:
    """Turn each image's arrays and ``Rows`` into tensors on the device.

    All images have the same names, and all ``Rows`` of an image the same selection.
    """
    device, first = outputs.cls.levels[0].device, next(iter(images.values()), {})
    if device == CPU and Rows not in map(type, first.values()):
        wrap = torch.from_numpy
        return {image: dict(zip(own, map(wrap, own.values()))) for image, own in images.items()}
    gathered = {name: value for name, value in first.items() if isinstance(value, Rows)}
    values = [value for own in images.values() for value in own.values()]
    if gathered:
        tensors = iter(_separate(_with_rows(images, gathered, outputs), device))
    else:
        tensors = iter(upload_all(values, device))
    return {image: dict(zip(own, tensors)) for image, own in images.items()}


def _with_rows(
    images: Mapping[int, Mapping[str, Any]], gathered: Mapping[str, Rows], outputs: Outputs
) -> list[Tensor]:
    """Every value of every image, as views of tensors that the images share."""
    device = outputs.cls.levels[0].device
    arrays = [v for own in images.values() for v in own.values() if not isinstance(v, Rows)]
    chosen = {image: own[next(iter(gathered))].selected for image, own in images.items()}
    runs = [[i] for i in range(len(outputs.cls.levels))] if device == CPU else level_runs(outputs)
    anchors = [outputs.anchors(run[0]) for run in runs]
    places, order, counts = _places(chosen, runs, anchors, level_sizes(outputs))
    sent, rows = iter(_upload_together([places, order, *arrays], device)), {}
    by_run, back = next(sent).split_with_sizes(counts, 1), next(sent)
    used = [i for i, count in enumerate(counts) if count] or [0]
    for name, (field, _, activate) in gathered.items():
        parts = [joined(field, runs[i], anchors[i])[by_run[i].unbind()] for i in used]
        found = parts[0] if len(parts) == 1 else torch.cat(parts).index_select(0, back)
        found = outputs.scores_of(found) if activate else found
        rows[name] = iter(found.split_with_sizes([len(own.scores) for own in chosen.values()]))
    return [next(rows.get(name, sent)) for own in images.values() for name in own]


def _places(
    chosen: Mapping[int, Selected], runs: list[list[int]], anchors: list[int], sizes: list[int]
) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """(3, n) images, cells and anchors by run; the order that undoes that; and each run's count."""
    images = np.array([*chosen], np.int64).repeat([len(own.scores) for own in chosen.values()])
    levels, priors, _ = np.concatenate([own.places for own in chosen.values()]).T
    of_level = [
        (i, anchors[i], sum(sizes[run[0] : level])) for i, run in enumerate(runs) for level in run
    ]
    run, per_cell, start = np.array(of_level, np.int64)[levels].T
    order = run.argsort(kind='stable')
    places = np.array((images, *np.divmod(priors + start, per_cell))).take(order, 1)
    return places, order.argsort(), np.bincount(run, minlength=len(runs)).tolist()


def upload_all(arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    """Arrays of int64 or float32 as tensors on the device, after one copy from the host."""
    return _separate(_upload_together(arrays, device), device)


def _upload_together(arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    """Off the CPU the tensors are views of one buffer."""
    if device == CPU or not arrays:
        return [*map(torch.from_numpy, arrays)]

    def at_once() -> list[Tensor]:
        # Each starts at a multiple of 8 bytes, so that the buffer can be viewed as either type.
        starts = [0, *itertools.accumulate(-(-array.nbytes // 8) * 8 for array in arrays)]
        buffer = np.zeros(starts[-1] + 8, np.uint8)
        for array, start in zip(arrays, starts):
            buffer[start : start + array.nbytes].view(array.dtype)[:] = array.ravel()
        sent = upload(buffer.view(np.int64), device)
        typed = {own: sent.view(dtype) for own, dtype in _TYPES.items()}
        return [
            typed[array.dtype].narrow(0, start // array.itemsize, array.size).view(array.shape)
            for array, start in zip(arrays, starts)
        ]

    return or_on_host(device, at_once, lambda: [upload(array, device) for array in arrays])


def _separate(views: list[Tensor], device: torch.device) -> list[Tensor]:
    """Give each view memory of its own, so that saving one result does not save the whole batch."""

    def one_by_one() -> list[Tensor]:
        return [view if view._base is None else view.clone() for view in views]

    def at_once() -> list[Tensor]:
        # A `_foreach` operation takes one launch if its tensors have one type. Before torch 2.1 it
        # mishandles empty ones on CUDA.
        bits = {i: v.view(torch.int32) for i, v in enumerate(views) if _has_whole_words(v)}
        copies = dict(zip(bits, torch._foreach_mul([*bits.values()], 1) if bits else ()))
        return [copies[i].view(v.dtype) if i in bits else v.clone() for i, v in enumerate(views)]

    return one_by_one() if device == CPU else or_on_host(device, at_once, one_by_one)


def _has_whole_words(view: Tensor) -> bool:
    return view.numel() > 0 and view.element_size() >= 4 and view.is_contiguous()
