"""Bringing the results of a batch to the maps' device, in one copy."""

from __future__ import annotations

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
    arrays = [v for own in images.values() for v in own.values() if not isinstance(v, Rows)]
    if not gathered:
        sent = iter(upload_all(arrays, device))
        return {image: dict(zip(own, sent)) for image, own in images.items()}

    chosen = {image: own[next(iter(gathered))].selected for image, own in images.items()}
    runs = [[i] for i in range(len(outputs.cls.levels))] if device == CPU else level_runs(outputs)
    anchors = [outputs.anchors(run[0]) for run in runs]
    places, order, counts = _places(chosen, runs, anchors, level_sizes(outputs))
    sent, rows = iter(upload_all([places, order, *arrays], device)), {}
    by_run, back = next(sent).split_with_sizes(counts, 1), next(sent)
    used = [i for i, count in enumerate(counts) if count] or [0]
    for name, (field, _, activate) in gathered.items():
        parts = [joined(field, runs[i], anchors[i])[by_run[i].unbind()] for i in used]
        found = parts[0] if len(parts) == 1 else torch.cat(parts).index_select(0, back)
        found = outputs.scores_of(found) if activate else found
        rows[name] = iter(found.split_with_sizes([len(own.scores) for own in chosen.values()]))
    return {
        image: {name: next(rows.get(name, sent)) for name in own} for image, own in images.items()
    }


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
    """Arrays of int64 or float32 as tensors, which off the CPU are parts of one buffer."""
    if device == CPU or not arrays:
        return [*map(torch.from_numpy, arrays)]

    def at_once() -> list[Tensor]:
        # Each starts at a multiple of 16 bytes, as a tensor of its own would.
        starts = np.cumsum([0, *(-(-array.nbytes // 16) * 16 for array in arrays)]).tolist()
        buffer = np.zeros(starts[-1] + 16, np.uint8)
        for array, start in zip(arrays, starts):
            buffer[start : start + array.nbytes].view(array.dtype)[:] = array.ravel()
        sent = upload(buffer.view(np.int64), device)
        typed = {own: sent.view(dtype) for own, dtype in _TYPES.items()}
        return [
            typed[array.dtype].narrow(0, start // array.itemsize, array.size).view(array.shape)
            for array, start in zip(arrays, starts)
        ]

    return or_on_host(device, at_once, lambda: [upload(array, device) for array in arrays])
