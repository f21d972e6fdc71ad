"""mmdet 2's results, and the arguments of its ``_bbox_post_process``."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ...core.instances import Instances
from ...core.select import Outputs, Rows, Selected, upload, upload_all
from ...errors import InputError
from ..calls import Call, Meta
from ..tensors import to_host

_CANDIDATE_ARGUMENTS = ('mlvl_bboxes', 'mlvl_scores', 'mlvl_labels', 'mlvl_score_factors')
#: Boxes with scores and their labels, as tensors.
Result = tuple


def rescaled(boxes: Tensor, meta: Meta, rescale: bool) -> tuple[np.ndarray, None]:
    if not rescale:
        return to_host(boxes), None
    if meta.get('scale_factor') is None:
        raise InputError("rescale=True needs the image's scale_factor in its meta")
    return to_host(boxes) / np.asarray(meta['scale_factor'], np.float32), None


def columns(kept: Instances, with_nms: bool) -> dict[str, np.ndarray | Rows]:
    if not with_nms:
        return dict(boxes=kept.boxes, scores=kept.scores, labels=kept.labels)
    return dict(dets=np.concatenate((kept.boxes, kept.scores[:, None]), 1), labels=kept.labels)


def assembled(tensors: Mapping[str, Tensor], box_type: type) -> tuple:
    return tuple(tensors.values())


def packed(kept: Instances, with_nms: bool, device: torch.device) -> tuple:
    return tuple(upload_all([*columns(kept, with_nms).values()], device))


def of_tensors(dets: Tensor, labels: Tensor) -> tuple:
    return dets, labels


def count(result: tuple | list | Tensor) -> int:
    """Count the boxes in (boxes, labels), an RPN's tensor or an RoI head's per-class arrays."""
    boxes = result[0] if isinstance(result, tuple) else result
    return sum(map(len, boxes)) if isinstance(boxes, list) else len(boxes)


def extra_fields(
    names: Sequence[str], outputs: Outputs, selected: Selected
) -> dict[str, np.ndarray | Rows]:
    return {}  # the option is rejected on mmdet 2, whose results are tuples


def finish_arguments(
    call: Call,
    image: int,
    selected: Selected,
    boxes: Tensor,
    fields: Mapping[str, Tensor],
    outputs: Outputs,
) -> tuple[tuple, dict[str, object]]:
    device = outputs.cls.levels[0].device
    counts = np.bincount(selected.levels, minlength=len(outputs.cls.levels)).tolist()
    *lists, factors = (
        None if array is None else list(upload(array, device).split(counts))
        for array in (selected.scores, selected.labels, to_host(boxes), selected.factors)
    )
    scale = call.metas[image]['scale_factor']
    return (*lists, scale, call.cfg, call.rescale, call.with_nms, factors), dict(call.extra_kwargs)


def unpack_candidates(arguments: Mapping[str, Any]) -> tuple:
    joined = (
        torch.cat(list(arguments[name])) if arguments.get(name) else None
        for name in _CANDIDATE_ARGUMENTS
    )
    return (*joined, dict(scale_factor=arguments.get('scale_factor')))


def repacked(kept: Instances, arguments: Mapping[str, Any], device: torch.device) -> tuple:
    return packed(kept, arguments.get('with_nms', True), device)
