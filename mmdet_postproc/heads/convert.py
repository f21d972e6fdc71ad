"""Between mmdet's tensors and the core's arrays."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
import torch
from torch import Tensor

from ..core.candidates import Candidates, as_array
from ..core.select import CPU


def to_host(tensor: Tensor, dtype: torch.dtype = torch.float32) -> np.ndarray:
    if tensor.requires_grad or tensor.dtype != dtype or tensor.device != CPU:
        tensor = tensor.detach().to('cpu', dtype)
    return as_array(tensor.numpy(), None)


def host_scores(scores: Tensor) -> np.ndarray:
    if scores.dim() != 1:
        raise ValueError(
            '_bbox_post_process takes one score and one label for each box, but the scores have '
            f'the shape {tuple(scores.shape)}. Leave selection to the plugin: see postproc_decode'
        )
    return to_host(scores)


def pooled_views(views: Sequence[tuple[Tensor, Tensor, Tensor]]) -> Candidates:
    """The (boxes, scores, labels) of all views as one set of candidates."""
    boxes, scores, labels = (torch.cat(parts) for parts in zip(*views))
    sources = np.repeat(np.arange(len(views), dtype=np.int64), [len(view[1]) for view in views])
    return Candidates(
        to_host(boxes), to_host(scores), to_host(labels, torch.int64), sources=sources
    )


def as_batch(maps: Sequence[Any]) -> list[Any]:
    """One image's maps as a batch of one."""
    return [None if level is None else level[None] for level in maps]
