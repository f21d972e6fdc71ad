"""mmdet 3's results, and the arguments of its ``_bbox_post_process``. ``v2`` has the same names.

Boxes are a plain tensor, ``HorizontalBoxes``, or another ``BaseBoxes``.
"""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any, Mapping

import numpy as np
import torch
from mmdet.structures.bbox import BaseBoxes, get_box_tensor, get_box_wh, scale_boxes
from mmengine.structures import InstanceData
from torch import Tensor

from ...core.candidates import Detections
from ...core.select import Outputs, Selected, upload
from ...errors import InputError
from ..tensors import to_host
from .fields import extra_fields  # noqa: F401

if TYPE_CHECKING:
    from ..calls import Call

FINISH_PARAMETERS = ('results', 'cfg', 'rescale', 'with_nms', 'img_meta')
count = len


def rescaled(boxes: Any, meta: Any, rescale: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """The boxes as an array, and their widths and heights unless they are upright."""
    scale = None
    if rescale:
        if meta is None or meta.get('scale_factor') is None:
            raise InputError("rescale=True needs the image's scale_factor in its meta")
        scale = [1 / factor for factor in meta['scale_factor']]
    if isinstance(boxes, Tensor) and boxes.shape[1] == 4:
        array = to_host(boxes)
        return array if scale is None else array * np.array(scale * 2, np.float32), None
    boxes = boxes.detach().to('cpu', torch.float32).clone()
    if scale is not None:
        boxes = scale_boxes(boxes, scale)
    return to_host(get_box_tensor(boxes)), to_host(torch.stack(get_box_wh(boxes), 1))


def packed(
    kept: Detections, boxes: Any, fields: Mapping[str, Any], with_nms: bool, device: Any
) -> InstanceData:
    """The detections, with boxes of the same type as ``boxes``."""
    own = dict(scores=upload(kept.scores, device), labels=upload(kept.labels, device))
    return _instances(bboxes=_like(boxes, kept.boxes, device), **own, **fields)


def finish_arguments(
    call: Call, image: int, selected: Selected, boxes: Any, fields: Any, outputs: Outputs
) -> tuple[tuple, dict[str, Any]]:
    device = outputs.cls.levels[0].device
    arrays = dict(scores=selected.scores, labels=selected.labels, score_factors=selected.factors)
    own = {name: upload(array, device) for name, array in arrays.items() if array is not None}
    results, cfg = _instances(bboxes=boxes.to(device), **own, **fields), copy.deepcopy(call.cfg)
    values = results, cfg, call.rescale, call.with_nms, call.metas[image]
    return (), dict(zip(FINISH_PARAMETERS, values))


def given_candidates(named: Mapping[str, Any]) -> tuple:
    fields = map(named['results'].get, ('bboxes', 'scores', 'labels', 'score_factors'))
    return (*fields, named.get('img_meta'))


def repacked(kept: Detections, named: Mapping[str, Any], device: Any) -> InstanceData:
    """The detections, with every other field of the results that the candidates came in."""
    given = named['results']
    results = given[upload(kept.rows, device)] if len(given) else given.new()
    results.pop('score_factors', None)
    results.bboxes = _like(given.bboxes, kept.boxes, device)
    results.scores = upload(kept.scores, device)
    return results


def _like(original: Any, array: np.ndarray, device: Any) -> Any:
    tensor = upload(array, device)
    return type(original)(tensor, clone=False) if isinstance(original, BaseBoxes) else tensor


def _instances(**fields: Any) -> InstanceData:
    results = InstanceData()
    for name, value in fields.items():
        results.set_field(value, name)  # an assignment would measure every field again
    return results
