"""Decoding the selected boxes.

mmdet's coders take dozens of small torch operations, which cost more than all the rest of a
prediction. A kernel stands in for exactly these stock methods; any other coder is called.
"""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch
from mmdet.models.dense_heads import gfl_head
from torch import Tensor

from ..core.kernels.decode import (
    boxes_from_buckets,
    boxes_from_deltas,
    boxes_from_distances,
    mean_bins,
)
from ..stack import MMDET2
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
_MAX_LOG_SCALE = math.log(1000 / 16)  # the default `wh_ratio_clip`, which no head overrides


def decode_boxes(coder: Any, priors: Any, preds: Tensor, img_shape: Sequence[int] | None) -> Any:
    """``coder.decode(priors, preds, max_shape=img_shape)``."""
    columns = _PRIOR_COLUMNS.get(_plain_method(coder, priors))
    if columns is None or priors.shape != (len(preds), columns) or preds.shape[1] != 4:
        return coder.decode(priors, preds, max_shape=img_shape)
    if columns == 2:
        frame = _frame(coder.clip_border is not False, img_shape, 0)  # this coder clips at None
        return torch.from_numpy(boxes_from_distances(to_host(priors), to_host(preds), frame))
    frame = _frame(coder.clip_border, img_shape, 0)
    limits = (math.inf, -_MAX_LOG_SCALE, _MAX_LOG_SCALE)
    if coder.add_ctr_clamp:
        limits = (float(coder.ctr_clamp), -math.inf, _MAX_LOG_SCALE)
    means, stds = tuple(map(float, coder.means)), tuple(map(float, coder.stds))
    return torch.from_numpy(
        boxes_from_deltas(to_host(priors), to_host(preds), frame, means, stds, limits)
    )


def decode_buckets(coder: Any, anchors: Any, preds: Tensor, img_shape: Sequence[int]) -> tuple:
    """SABL's boxes and confidences, from the buckets' logits and offsets side by side."""
    is_stock = _plain_method(coder, anchors) is BucketingBBoxCoder.decode
    if not is_stock or anchors.shape != (len(preds), 4) or preds.shape[1] < 8:
        halves = [half.contiguous() for half in preds.chunk(2, 1)]
        return tuple(coder.decode(anchors, halves, max_shape=img_shape))
    frame = _frame(coder.clip_border, img_shape, 1)
    settings = frame, float(coder.num_buckets), float(coder.scale_factor)
    decoded = boxes_from_buckets(to_host(anchors), to_host(preds), *settings)
    return tuple(map(torch.from_numpy, decoded))


def _plain_method(coder: Any, priors: Any) -> Any:
    """The function behind ``coder.decode``, if it takes and gives plain tensors."""
    is_plain = isinstance(priors, Tensor) and not getattr(coder, 'use_box_type', False)
    return getattr(coder.decode, '__func__', None) if is_plain else None


def _frame(clips: Any, img_shape: Sequence[int] | None, inset: int) -> tuple[float, float, float]:
    if clips and img_shape is not None:
        return 0.0, float(img_shape[1] - inset), float(img_shape[0] - inset)
    return -math.inf, math.inf, math.inf


def integral(module: Any, preds: Tensor) -> Tensor:
    """``module(preds)``: from (n, 4 * bins) logits, the mean bin under each side's softmax."""
    bins = preds.shape[1] // 4
    if type(module) is not gfl_head.Integral or module.project.tolist() != list(range(bins)):
        return module(preds)
    logits = preds.view(-1, bins)
    means, precise = mean_bins(logits.exp().numpy())
    if not precise:
        means, _ = mean_bins(logits.softmax(1).numpy())
    return torch.from_numpy(means.reshape(-1, 4))
