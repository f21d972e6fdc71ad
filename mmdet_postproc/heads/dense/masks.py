"""Mask prediction and upsampling for RTMDet-Ins."""

from __future__ import annotations

import functools
import math
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Callable, Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from ...core.kernels.masks import TAPS, draw_masks
from ...core.select import CPU
from ...core.select.exact import min_passing_value
from ...stack import MMDET2
from ..calls import Meta
from ..tensors import to_host

if TYPE_CHECKING:
    from mmengine.structures import InstanceData

if not MMDET2:
    from mmdet.models.dense_heads.rtmdet_ins_head import RTMDetInsHead

    _STOCK_LOGITS = RTMDetInsHead._mask_predict_by_feat_single
    _STOCK_POST_PROCESS = RTMDetInsHead._bbox_mask_post_process

#: Chunk size, in pixels summed over masks, at which a layer's activations fit the CPU cache.
_CHUNK_PIXELS = 2**15
#: The stock head normalizes the offset from a pixel to a prior by this many strides.
_OFFSET_STRIDES = 8


def with_masks(
    head: nn.Module,
    kept: InstanceData,
    features: Tensor,
    cfg: Mapping[str, Any] | None,
    rescale: bool,
    meta: Meta | None,
) -> InstanceData:
    """Add binary ``masks`` of shape (n, H, W) to the kept detections, and return them."""
    threshold = (head.test_cfg if cfg is None else cfg)['mask_thr_binary']
    features, masks = features.float(), None
    post_process = head.postproc_stock()._bbox_mask_post_process
    if features.device == CPU and len(kept) and post_process.__func__ is _STOCK_POST_PROCESS:
        logits = to_host(_logits(head, features, kept.kernels.float(), kept.priors))
        # Only torch's interpolation reproduces how infinity and NaN spread to other pixels.
        if logits.ndim == 3 and logits.size and np.isfinite((logits.min(), logits.max())).all():
            stride = head.prior_generator.strides[0][0]
            masks = _upsample_masks(logits, stride, float(threshold), meta if rescale else None)
    if masks is None:
        masks = _stock_masks(post_process, kept, features, threshold, rescale, meta)
    kept.masks = masks
    return kept


def _stock_masks(
    post_process: Callable[..., InstanceData],
    kept: InstanceData,
    features: Tensor,
    threshold: float,
    rescale: bool,
    meta: Meta | None,
) -> Tensor:
    """Get the masks from the stock method, with inputs that it neither suppresses nor reorders."""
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
    return post_process(in_order, features, masks_only, rescale, True, meta).masks


@torch.no_grad()
def _logits(head: nn.Module, features: Tensor, kernels: Tensor, priors: Tensor) -> Tensor:
    """Run each detection's dynamic convolutions on the mask features, giving (n, H, W)."""
    predict = head._mask_predict_by_feat_single
    if getattr(predict, '__func__', None) is not _STOCK_LOGITS or head.num_dyconvs < 2:
        return predict(features, kernels, priors)
    count, size = len(kernels), features.shape[-2:]
    layers = [
        (weight.reshape(count, -1, weight.shape[1]), bias.reshape(count, -1, 1))
        for weight, bias in zip(*head.parse_dynamic_params(kernels))
    ]
    # The first layer takes the offset from the pixel to the prior. With the prior's part moved into
    # the bias, all detections share one input.
    pixels = head.prior_generator.single_level_grid_priors(size, level_idx=0, device=CPU)
    shared = torch.cat((-pixels.T, features.reshape(-1, len(pixels)), torch.ones(1, len(pixels))))
    weight, bias = layers.pop(0)
    offset_weight = weight[:, :, :2] / (_OFFSET_STRIDES * priors[:, 2, None, None])
    bias = bias + (offset_weight * priors[:, None, :2]).sum(2, keepdim=True)
    first = torch.cat((offset_weight, weight[:, :, 2:], bias), 2)

    logits, step = torch.empty(count, 1, len(pixels)), max(_CHUNK_PIXELS // len(pixels), 1)
    with torch.autocast('cpu', enabled=False):
        for start in range(0, count, step):
            chunk = slice(start, start + step)
            values = first[chunk] @ shared
            for weight, bias in layers:
                values = torch.baddbmm(bias[chunk], weight[chunk], values.relu_())
            logits[chunk] = values
    return logits.view(count, *size)


def _upsample_masks(logits: np.ndarray, stride: int, threshold: float, meta: Meta | None) -> Tensor:
    """Upsample and threshold to the input size, or with a ``meta`` to the original size."""
    axes = []
    for axis, cells in enumerate(logits.shape[1:]):
        resized = cropped = None
        if meta is not None:
            factor = meta['scale_factor'][_height_scale_index() ^ axis]
            resized = math.ceil(cells * stride * (1 / factor))
            cropped = meta['ori_shape'][axis]
        axes += [table[:cropped] for table in _interpolation_taps(cells, stride, resized)]
    masks = np.zeros((len(logits), len(axes[0]), len(axes[2])), bool)
    draw_masks(logits, *axes, min_passing_value(threshold, inclusive=False, activated=False), masks)
    return torch.from_numpy(masks)


@functools.lru_cache(maxsize=None)
def _height_scale_index() -> int:
    """Find the ``scale_factor`` index that stock uses for height. mmdet 3.3.0 uses the width's."""
    from mmengine.structures import InstanceData

    one = torch.zeros(1, 1, 1, device=CPU)
    head = SimpleNamespace(
        prior_generator=SimpleNamespace(strides=[(1, 1)]),
        _mask_predict_by_feat_single=lambda *inputs: one,
    )
    kept = InstanceData(labels=one[0, 0].long(), kernels=one, priors=one)
    meta = dict(scale_factor=(1, 0.5), ori_shape=(2, 2))
    post_process = functools.partial(_STOCK_POST_PROCESS, head)
    return _stock_masks(post_process, kept, one, 0.5, True, meta).shape[1] - 1


@functools.lru_cache(maxsize=256)
def _interpolation_taps(
    cells: int, stride: int, resized: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return each output pixel's first source cell along an axis, and the weights from there on.

    They are measured by interpolating impulse trains, spaced so that no pixel mixes two impulses.
    """
    impulses = torch.arange(cells) % TAPS == torch.arange(TAPS)[:, None]
    probes = torch.cat((impulses, impulses * torch.arange(cells))).float()[None]
    probes = interpolate(probes, scale_factor=stride, mode='linear', align_corners=False)
    if resized is not None:
        probes = interpolate(probes, size=resized, mode='linear', align_corners=False)
    tap_weights, weighted_cells = probes[0].numpy().reshape(2, TAPS, -1)
    source_cells = np.divide(
        weighted_cells, tap_weights, out=np.full_like(tap_weights, cells), where=tap_weights > 0
    )
    first_cells = source_cells.min(0).round().astype(np.int64).clip(0, cells - 1)
    weights = np.take_along_axis(tap_weights.T, (first_cells[:, None] + np.arange(TAPS)) % TAPS, 1)
    return first_cells, np.ascontiguousarray(weights)
