"""RTMDet-Ins's masks."""

from __future__ import annotations

import functools
import math
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from ...core.kernels.masks import TAPS, draw_masks
from ...core.select import CPU
from ...core.select.exact import least_passing
from ...stack import MMDET2
from ..tensors import to_host

if not MMDET2:
    from mmdet.models.dense_heads.rtmdet_ins_head import RTMDetInsHead

    _STOCK_LOGITS = RTMDetInsHead._mask_predict_by_feat_single
    _STOCK_DRAWING = RTMDetInsHead._bbox_mask_post_process

#: A layer's values for this many pixels, of however many masks, stay in the CPU's cache.
_PIXELS_AT_ONCE = 2**15
#: The stock head measures the way from a prior to a pixel in this many of the prior's strides.
_STRIDES_A_UNIT = 8


def with_masks(head: Any, kept: Any, features: Tensor, cfg: Any, rescale: bool, meta: Any) -> Any:
    threshold = (head.test_cfg if cfg is None else cfg)['mask_thr_binary']
    features, masks = features.float(), None
    draw = head.postproc_stock()._bbox_mask_post_process
    if features.device == CPU and len(kept) and draw.__func__ is _STOCK_DRAWING:
        logits = to_host(_logits(head, features, kept.kernels.float(), kept.priors))
        # An infinity or a NaN spreads to other pixels in a way that only torch's own steps give.
        if logits.ndim == 3 and logits.size and np.isfinite((logits.min(), logits.max())).all():
            stride = head.prior_generator.strides[0][0]
            masks = _drawn(logits, stride, float(threshold), meta if rescale else None)
    if masks is None:
        masks = _drawn_by_stock(draw, kept, features, threshold, rescale, meta)
    kept.masks = masks
    return kept


def _drawn_by_stock(
    draw: Any, kept: Any, features: Tensor, threshold: float, rescale: bool, meta: Any
) -> Tensor:
    """``draw`` gets nothing to suppress or reorder."""
    from mmengine.config import ConfigDict

    count, device = len(kept), features.device
    in_order = type(kept)(
        bboxes=torch.zeros(count, 4, device=device),
        scores=torch.arange(count, 0, -1, device=device).float(),
        labels=kept.labels,
        kernels=kept.kernels.float(),
        priors=kept.priors,
    )
    masks_only = ConfigDict(nms=None, max_per_img=count, mask_thr_binary=threshold)
    return draw(in_order, features, masks_only, rescale, True, meta).masks


@torch.no_grad()
def _logits(head: Any, features: Tensor, kernels: Tensor, priors: Tensor) -> Tensor:
    """(n, H, W): each detection's own little network, run on every pixel of the features."""
    predict = head._mask_predict_by_feat_single
    if getattr(predict, '__func__', None) is not _STOCK_LOGITS or head.num_dyconvs < 2:
        return predict(features, kernels, priors)
    count, size = len(kernels), features.shape[-2:]
    layers = [
        (weight.reshape(count, -1, weight.shape[1]), bias.reshape(count, -1, 1))
        for weight, bias in zip(*head.parse_dynamic_params(kernels))
    ]
    # The first layer sees the way from the pixel to the prior. With the prior's part moved into
    # the bias, all detections share one input.
    pixels = head.prior_generator.single_level_grid_priors(size, level_idx=0, device=CPU)
    shared = torch.cat((-pixels.T, features.reshape(-1, len(pixels)), torch.ones(1, len(pixels))))
    weight, bias = layers.pop(0)
    by_way = weight[:, :, :2] / (_STRIDES_A_UNIT * priors[:, 2, None, None])
    bias = bias + (by_way * priors[:, None, :2]).sum(2, keepdim=True)
    first = torch.cat((by_way, weight[:, :, 2:], bias), 2)

    logits, step = torch.empty(count, 1, len(pixels)), max(_PIXELS_AT_ONCE // len(pixels), 1)
    with torch.autocast('cpu', enabled=False):
        for start in range(0, count, step):
            some = slice(start, start + step)
            values = first[some] @ shared
            for weight, bias in layers:
                values = torch.baddbmm(bias[some], weight[some], values.relu_())
            logits[some] = values
    return logits.view(count, *size)


def _drawn(logits: np.ndarray, stride: int, threshold: float, meta: Any) -> Tensor:
    """At the input's size, or with a ``meta`` at the original image's."""
    axes = []
    for axis, cells in enumerate(logits.shape[1:]):
        resized = shown = None
        if meta is not None:
            factor = meta['scale_factor'][_factor_of_height() ^ axis]
            resized = math.ceil(cells * stride * (1 / factor))
            shown = meta['ori_shape'][axis]
        axes += [table[:shown] for table in _taps(cells, stride, resized)]
    masks = np.zeros((len(logits), len(axes[0]), len(axes[2])), bool)
    draw_masks(logits, *axes, least_passing(threshold, inclusive=False, activated=False), masks)
    return torch.from_numpy(masks)


@functools.lru_cache(maxsize=None)
def _factor_of_height() -> int:
    """Which of the two scale factors the stock head takes: mmdet 3.3.0's takes the width's."""
    from mmengine.structures import InstanceData

    one = torch.zeros(1, 1, 1, device=CPU)
    head = SimpleNamespace(
        prior_generator=SimpleNamespace(strides=[(1, 1)]),
        _mask_predict_by_feat_single=lambda *inputs: one,
    )
    kept = InstanceData(labels=one[0, 0].long(), kernels=one, priors=one)
    meta = dict(scale_factor=(1, 0.5), ori_shape=(2, 2))
    draw = functools.partial(_STOCK_DRAWING, head)
    return _drawn_by_stock(draw, kept, one, 0.5, True, meta).shape[1] - 1


@functools.lru_cache(maxsize=256)
def _taps(cells: int, stride: int, resized: int | None) -> tuple[np.ndarray, np.ndarray]:
    """For each pixel along an axis, the first cell that it mixes and the weights from there on.

    They are read from what torch makes of some combs, whose teeth never meet in one pixel.
    """
    teeth = torch.arange(cells) % TAPS == torch.arange(TAPS)[:, None]
    combs = torch.cat((teeth, teeth * torch.arange(cells))).float()[None]
    combs = interpolate(combs, scale_factor=stride, mode='linear', align_corners=False)
    if resized is not None:
        combs = interpolate(combs, size=resized, mode='linear', align_corners=False)
    shares, weighted_cells = combs[0].numpy().reshape(2, TAPS, -1)
    mixed = np.divide(weighted_cells, shares, out=np.full_like(shares, cells), where=shares > 0)
    firsts = mixed.min(0).round().astype(np.int64).clip(0, cells - 1)
    weights = np.take_along_axis(shares.T, (firsts[:, None] + np.arange(TAPS)) % TAPS, 1)
    return firsts, np.ascontiguousarray(weights)
