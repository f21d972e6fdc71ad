"""Box decoding for the selected candidates.

mmdet's coders use dozens of small torch operations, which cost more than the rest of the
post-processing. Kernels replace the common stock ``decode`` methods; other coders are called as is.
"""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, Protocol, Sequence

import numpy as np
import torch
from mmdet.models.dense_heads import gfl_head, yolox_head
from torch import Tensor, nn

from ..core.kernels.decode import (
    boxes_from_buckets,
    boxes_from_deltas,
    boxes_from_distances,
    centres_and_distances,
    scaled_boxes,
)
from ..core.select import CPU
from ..core.tracing import is_tracing
from ..stack import MMDET2
from .family import Picks
from .tensors import to_host

if MMDET2:
    from mmdet.core.bbox.coder import BucketingBBoxCoder, DeltaXYWHBBoxCoder, DistancePointBBoxCoder
else:
    from mmdet.models.task_modules import (
        BucketingBBoxCoder,
        DeltaXYWHBBoxCoder,
        DistancePointBBoxCoder,
    )

_PRIOR_COLUMNS = {DistancePointBBoxCoder.decode: 2, DeltaXYWHBBoxCoder.decode: 4}
_ANCHOR_CENTRE = gfl_head.GFLHead.anchor_center
_YOLOX_DECODE = yolox_head.YOLOXHead._bbox_decode
_MAX_LOG_SCALE = math.log(1000 / 16)  # the default `wh_ratio_clip`, which no head overrides
#: Maps rows of (cx, cy, w, h) to (x1, y1, x2, y2).
_TO_CORNERS = np.array(
    [[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]], np.float32
)
_ZERO, _ONE = np.zeros((), np.float32), np.ones((), np.float32)


class _Coder(Protocol):
    """A box coder of either mmdet version. Its attributes depend on its class."""

    def __getattr__(self, name: str) -> Any: ...


def decode_boxes(
    coder: _Coder, priors: Tensor, preds: Tensor, img_shape: Sequence[int] | None
) -> Tensor:
    """Return ``coder.decode(priors, preds, max_shape=img_shape)``, using a kernel if possible."""
    if (
        isinstance(priors, Tensor)
        and not is_tracing()
        and _decode_function(coder) in _PRIOR_COLUMNS
    ):
        boxes = boxes_by_kernel(coder, to_host(priors), to_host(preds), img_shape)
        if boxes is not None:
            return torch.from_numpy(boxes)
    return coder.decode(priors, preds, max_shape=img_shape)


def boxes_by_kernel(
    coder: _Coder, priors: np.ndarray, preds: np.ndarray, img_shape: Sequence[int] | None
) -> np.ndarray | None:
    """Decode contiguous float32 arrays. Return None if no kernel matches the coder."""
    columns, count = _PRIOR_COLUMNS.get(_decode_function(coder)), len(preds)
    if priors.shape != (count, columns) or preds.shape != (count, 4):
        return None
    if columns == 2:
        # This coder also clips if `clip_border` is None.
        bounds = _clip_bounds(coder.clip_border is not False, img_shape)
        return boxes_from_distances(priors, preds, bounds)
    bounds = _clip_bounds(coder.clip_border, img_shape)
    limits = (math.inf, -_MAX_LOG_SCALE, _MAX_LOG_SCALE)
    if coder.add_ctr_clamp:
        limits = (float(coder.ctr_clamp), -math.inf, _MAX_LOG_SCALE)
    means, stds = tuple(map(float, coder.means)), tuple(map(float, coder.stds))
    return boxes_from_deltas(priors, preds, bounds, means, stds, limits)


def boxes_from_cells(
    head: nn.Module, points: np.ndarray, strides: np.ndarray, preds: np.ndarray
) -> np.ndarray | None:
    """Decode YOLOX's deltas to each point's cell. Return None if its decoding is overridden."""
    is_stock = getattr(head._bbox_decode, '__func__', None) is _YOLOX_DECODE
    if not is_stock or points.shape != strides.shape or preds.shape != (len(points), 4):
        return None
    halves = strides * np.float32(0.5)
    cells, limits = (
        np.concatenate((points - halves, points + halves), 1),
        (math.inf, -math.inf, math.inf),
    )
    return boxes_from_deltas(
        cells, preds, _clip_bounds(False, None), (0.0,) * 4, (1.0,) * 4, limits
    )


def decode_buckets(
    coder: _Coder, anchors: Tensor, preds: Tensor, img_shape: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Decode SABL's boxes and confidences from concatenated bucket logits and offsets."""
    is_plain = isinstance(anchors, Tensor) and not is_tracing()
    is_stock = is_plain and _decode_function(coder) is BucketingBBoxCoder.decode
    if is_stock and anchors.shape == (len(preds), 4) and preds.shape[1] >= 8:
        low, right, bottom = _clip_bounds(coder.clip_border, img_shape)
        settings = (low, right - 1, bottom - 1), float(coder.num_buckets), float(coder.scale_factor)
        arrays = boxes_from_buckets(to_host(anchors), to_host(preds), *settings)
        return torch.from_numpy(arrays[0]), torch.from_numpy(arrays[1])
    logits_and_offsets = [half.contiguous() for half in preds.chunk(2, 1)]
    boxes, confidences = coder.decode(anchors, logits_and_offsets, max_shape=img_shape)
    return boxes, confidences


def _decode_function(coder: _Coder) -> Callable[..., Tensor] | None:
    """Return the function behind ``coder.decode``, or None if it returns a box type."""
    has_type = getattr(coder, 'use_box_type', False)
    return None if has_type else getattr(coder.decode, '__func__', None)


def _clip_bounds(clips: bool, img_shape: Sequence[int] | None) -> tuple[float, float, float]:
    if clips and img_shape is not None:
        return 0.0, float(img_shape[1]), float(img_shape[0])
    return -math.inf, math.inf, math.inf


def from_bins(head: nn.Module, picks: Picks) -> tuple[Tensor, Tensor]:
    """Return GFL's anchor centres, and each side's expected distance over its bins."""
    anchors, preds, module = picks.priors, picks.preds, head.integral
    is_stock = getattr(head.anchor_center, '__func__', None) is _ANCHOR_CENTRE
    if is_stock and type(module) is gfl_head.Integral and not is_tracing():
        bins, count = _buffer_values(module.project), preds.shape[0]
        strides = to_host(picks.level_strides)[:, 0].take(picks.levels.numpy())
        shapes = anchors.shape, preds.shape, strides.shape
        if bins == [*range(len(bins))] and shapes == ((count, 4), (count, 4 * len(bins)), (count,)):
            logits = to_host(preds).reshape(4 * count, len(bins))
            centres, distances = centres_and_distances(to_host(anchors), logits, strides)
            return torch.from_numpy(centres), torch.from_numpy(distances)
    if is_tracing() and type(module) is gfl_head.Integral:  # torch 1.11 exports it wrongly
        # The buffer itself is on the model's device.
        project = torch.tensor(_buffer_values(module.project))
        means = (preds.reshape(-1, 4, module.reg_max + 1).softmax(2) * project).sum(2)
    else:
        means = module(preds)
    return head.anchor_center(anchors), means * picks.strides[:, :1]


def _buffer_values(buffer: Tensor) -> list[float]:
    if buffer.device == CPU:
        return buffer.tolist()
    return _cached_buffer_values(buffer, 0 if buffer.is_inference() else buffer._version)


@functools.lru_cache(maxsize=16)
def _cached_buffer_values(buffer: Tensor, version: int) -> list[float]:
    """Cache the copy, to avoid a device synchronization for each image."""
    return buffer.tolist()


def decode_normalized(preds: Tensor, img_shape: Sequence[int] | Tensor) -> Tensor:
    """Decode DETR's (cx, cy, w, h), given as fractions of the image size."""
    centres, halves = preds[:, :2], preds[:, 2:] * 0.5
    boxes = torch.cat((centres - halves, centres + halves), 1)
    size = img_shape if isinstance(img_shape, Tensor) else torch.tensor(img_shape)
    return boxes.clamp(0, 1) * size[[1, 0, 1, 0]]


def decode_normalized_array(preds: np.ndarray, img_shape: Sequence[int]) -> np.ndarray:
    """``decode_normalized`` in NumPy, which has less overhead per operation."""
    height, width = float(img_shape[0]), float(img_shape[1])
    boxes = np.minimum(np.maximum(preds.dot(_TO_CORNERS), _ZERO), _ONE)
    return scaled_boxes(boxes, width, height)
