"""mmdet 3's results, and the arguments of its ``_bbox_post_process``.

Boxes are a plain tensor, ``HorizontalBoxes``, or another ``BaseBoxes``.
"""

from __future__ import annotations

import copy
from typing import Any, Mapping

import numpy as np
import torch
from mmdet.structures.bbox import BaseBoxes, get_box_tensor, get_box_wh, scale_boxes
from mmengine.structures import InstanceData
from torch import Tensor

from ...core.instances import Instances
from ...core.kernels.decode import scaled_boxes
from ...core.select import Outputs, Rows, Selected, upload, upload_all
from ...errors import InputError
from ..calls import Call, Meta
from ..hooks import FINISH_PARAMETERS
from ..tensors import to_host
from .extra_fields import extra_fields  # noqa: F401

Result = InstanceData
count = len


def rescaled(
    boxes: Tensor | BaseBoxes, meta: Meta | None, rescale: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the boxes as an array, plus their sizes unless they are a plain (n, 4) tensor."""
    scale = None
    if rescale:
        if meta is None or meta.get('scale_factor') is None:
            raise InputError("rescale=True needs the image's scale_factor in its meta")
        scale = [1 / factor for factor in meta['scale_factor']]
    if isinstance(boxes, Tensor) and boxes.shape[1] == 4:
        array = to_host(boxes)
        if scale is None:
            return array, None
        scale_x, scale_y = scale
        return scaled_boxes(array, float(scale_x), float(scale_y)), None
    boxes = boxes.detach().to('cpu', torch.float32).clone()
    if scale is not None:
        boxes = scale_boxes(boxes, scale)
    return to_host(get_box_tensor(boxes)), to_host(torch.stack(get_box_wh(boxes), 1))


def columns(kept: Instances, with_nms: bool) -> dict[str, np.ndarray | Rows]:
    return dict(bboxes=kept.boxes, scores=kept.scores, labels=kept.labels)


def assembled(tensors: dict[str, Tensor], box_type: type) -> InstanceData:
    """Build the result from the ``columns`` and other fields, which are on the device."""
    if box_type is not Tensor:
        tensors['bboxes'] = _as_type(box_type, tensors['bboxes'])
    return _instances(**tensors)


def of_tensors(dets: Tensor, labels: Tensor) -> InstanceData:
    return _instances(bboxes=dets[:, :4], scores=dets[:, 4], labels=labels)


def finish_arguments(
    call: Call,
    image: int,
    selected: Selected,
    boxes: Tensor | BaseBoxes,
    fields: Mapping[str, Tensor],
    outputs: Outputs,
) -> tuple[tuple, dict[str, object]]:
    """Build the positional and keyword arguments of an overridden ``_bbox_post_process``."""
    device = outputs.cls.levels[0].device
    arrays = dict(scores=selected.scores, labels=selected.labels, score_factors=selected.factors)
    tensors = {name: upload(array, device) for name, array in arrays.items() if array is not None}
    results, cfg = _instances(bboxes=boxes.to(device), **tensors, **fields), copy.deepcopy(call.cfg)
    values = results, cfg, call.rescale, call.with_nms, call.metas[image]
    return (), dict(zip(FINISH_PARAMETERS, values))


def unpack_candidates(arguments: Mapping[str, Any]) -> tuple:
    """Return boxes, scores, labels, factors and meta from ``_bbox_post_process``'s arguments."""
    fields = map(arguments['results'].get, ('bboxes', 'scores', 'labels', 'score_factors'))
    return (*fields, arguments.get('img_meta'))


def repacked(kept: Instances, arguments: Mapping[str, Any], device: torch.device) -> InstanceData:
    """Return the kept rows of ``arguments['results']``, with new boxes, scores and labels."""
    candidates = arguments['results']
    arrays = kept.indices, kept.boxes, kept.scores, kept.labels
    rows, boxes, scores, labels = upload_all(arrays, device)
    results = candidates[rows] if len(candidates) else candidates.new()
    results.pop('score_factors', None)
    results.bboxes = _as_type(type(candidates.bboxes), boxes)
    results.scores, results.labels = scores, labels
    return results


def _as_type(box_type: type, boxes: Tensor) -> Tensor | BaseBoxes:
    return box_type(boxes, clone=False) if issubclass(box_type, BaseBoxes) else boxes


def _instances(**fields: Tensor) -> InstanceData:
    results = InstanceData()
    for name, value in fields.items():
        results.set_field(value, name)  # assignment would recheck every field's length
    return results
