"""RTMDet-Ins's masks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...core.select import CPU

_MASKS_AT_ONCE = 8


def with_masks(head: Any, kept: Any, features: Tensor, cfg: Any, rescale: bool, meta: Any) -> Any:
    """Let the stock method draw the masks, with nothing left for it to suppress or reorder."""
    from mmengine.config import ConfigDict

    count, device, features = len(kept), features.device, features.float()
    in_order = type(kept)(
        bboxes=torch.zeros(count, 4, device=device),
        scores=torch.arange(count, 0, -1, device=device).float(),
        labels=kept.labels,
        kernels=kept.kernels.float(),
        priors=kept.priors,
    )
    threshold = (head.test_cfg if cfg is None else cfg)['mask_thr_binary']
    masks_only = ConfigDict(nms=None, max_per_img=count, mask_thr_binary=threshold)
    draw = head.postproc_stock()._bbox_mask_post_process
    # A few at a time, the full-size float masks stay in the CPU's cache, which halves the time.
    step = _MASKS_AT_ONCE if device == CPU else max(count, 1)
    parts = [in_order[start : start + step] for start in range(0, count, step)] or [in_order]
    drawn = [draw(part, features, masks_only, rescale, True, meta) for part in parts]
    kept.masks = torch.cat([part.masks for part in drawn])
    return kept
