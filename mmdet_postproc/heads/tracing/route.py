"""What a twin does when it is traced: run the graph form, or else mmdet's code if that is right."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...core.select import Outputs
from ...errors import OptionError
from .. import compatibility
from ..calls import Call, Meta, Parameters
from ..capture import Capture, capture_candidates, open_captures
from ..dense.base import Dense
from ..dense.families import RPN
from ..head_options import HeadOptions
from ..hooks import BATCH, METAS, PREDICT
from ..results.installed import results
from ..roi.box_families import Boxes
from ..rows import ABSENT, as_field
from . import backends
from .batch import Frames, Padded, detect

#: The key of the one meta in which the ``export`` command passes the ``Frames`` of a whole batch.
FRAMES = 'postproc_frames'


def obstacles(processor: HeadOptions, cfg: Any = None) -> list[str]:
    """What keeps a head from the graph form, each with the reason."""
    family, options = processor.family, processor.options(cfg)
    options.require_nms_key()
    reasons = options.unexportable()
    reasons += ['masks (the graph gives only boxes, scores and labels)'] * family.carries_fields
    reasons += ['a text prompt (the graph takes only images)'] * family.takes_classes_from_prompt
    own_hooks = filter(processor.is_overridden, (family.image_hook, *family.finishers))
    return reasons + [
        f'its own {hook} (move the decoding into postproc_decode)' for hook in own_hooks
    ]


def traced(
    processor: HeadOptions, hook: str, args: tuple, kwargs: dict[str, Any], exporter: str
) -> Any:
    stock = getattr(processor.head.postproc_stock(), hook)
    given = [a for a in (*args, *kwargs.values()) if compatibility.is_test_cfg(a)]
    cfg = processor.cfg(*given[-1:])
    if hook == PREDICT:  # it calls BATCH, but a user's may never come back to the plugin
        with capture_candidates([processor.head], Capture()) as capture:
            found = stock(*args, **kwargs)
        if not capture.replays:
            reasons = [f'its own {BATCH} (let it call super())']
            compatibility.require_exportable(processor, cfg, exporter, reasons)
        return found

    for capture in open_captures(processor.head):
        capture.replays.append(lambda: traced(processor, hook, args, kwargs, exporter))
    call = _call(processor, hook, args, kwargs)
    if call is None:
        reasons = [f'a call of {hook} (call {BATCH})']
    elif FRAMES in call.metas[0]:
        return detect(
            processor, call, processor.family.outputs(*call.outputs), call.metas[0][FRAMES]
        )
    else:
        reasons = obstacles(processor, cfg) + backends.obstacles(exporter)
        reasons += ['with_nms=False (the graph ends in detections)'] * (not call.with_nms)
        if isinstance(processor.family, Boxes) and exporter != 'mmdeploy':
            reasons.append('an RoI head (export it with mmdeploy)')
        if isinstance(processor.family, Boxes) and not reasons:
            compatibility.require_same_proposals(processor, cfg)
        if not reasons:
            try:
                return _in_exporters_format(processor, call, exporter)
            except OptionError as error:  # of the decoding, which mmdet's code may yet export
                reasons = [str(error)]
    compatibility.require_exportable(processor, cfg, exporter, reasons)
    return stock(*args, **kwargs)


def _call(processor: HeadOptions, hook: str, args: tuple, kwargs: dict[str, Any]) -> Call | None:
    """None for a hook that the graph form does not stand in for."""
    family = processor.family
    if hook == BATCH:
        parameters = family.parameters[hook]
        return Call.of(parameters, parameters.bind(hook, args, kwargs))
    # mmdet 2's own exporter also serves TensorRT, so it keeps what it can do.
    is_served = hook == 'onnx_export' and isinstance(family, Dense) and not isinstance(family, RPN)
    if not (is_served and compatibility.lost_in_stock_export(processor, processor.cfg(), hook)):
        return None
    outputs = family.parameters[BATCH].outputs
    # The detector passes None for the factors of a head that has none.
    names = (*outputs, *['no_factors'] * (len(outputs) == 2), METAS, 'with_nms')
    named = Parameters(names).bind(hook, args, kwargs)
    metas = [dict(img_shape=named[METAS][0]['img_shape_for_onnx'])]
    return Call.of(family.parameters[BATCH], {**named, METAS: metas})


def _in_exporters_format(processor: HeadOptions, call: Call, exporter: str) -> Any:
    """The graph form is traced on the CPU, and its results return to the model's device."""
    family = processor.family
    if exporter == 'trace':
        (call,) = family.batches(call)
        scales = _pairs(call.metas, 'scale_factor') if call.rescale else None
        frames = Frames(_pairs(call.metas, 'img_shape'), scales, _original_sizes(call))
        outputs = family.outputs(*call.outputs)
        padded, device = detect(processor, call, outputs, frames), outputs.cls.levels[0].device
        images = range(len(call.metas))
        return [family.completed(_unpadded(padded, i, device), call, i) for i in images]

    # One meta stands for the batch, and the boxes stay in the input's pixels.
    if call.metas[0].get('img_shape') is None:
        call = call._replace(metas=next(r.metas for r in open_captures(processor.head) if r.metas))
    is_roi = isinstance(family, Boxes)
    outputs = _roi_outputs(family, *call.outputs) if is_roi else family.outputs(*call.outputs)
    padded = detect(processor, call, outputs, Frames(_pairs(call.metas[:1], 'img_shape'), None))
    return tuple(part.to(outputs.cls.levels[0].device) for part in padded)


def _roi_outputs(family: Any, rois: Tensor, logits: Tensor, preds: Tensor) -> Outputs:
    """mmdeploy gives tensors (batch, RoIs, k), and fills each image's up with RoIs of no size."""
    as_one = family.outputs(*([part.flatten(0, 1)] for part in (rois, logits, preds)))
    scores, boxes = (
        field.levels[0].permute(0, 2, 3, 1).reshape(*rois.shape[:2], int(field.levels[0].shape[1]))
        for field in as_one[:2]
    )
    scores = torch.where(rois[:, :, 3:4] > rois[:, :, 1:2], scores, torch.tensor(ABSENT).to(scores))
    return as_one._replace(cls=as_field(scores, as_one.cls.window), preds=as_field(boxes))


def _pairs(metas: Any, key: str) -> Tensor:
    """The first two numbers under a key of each meta. Any of them may be a traced tensor."""

    def pair(meta: Meta) -> Tensor:
        numbers = (meta[key][0], meta[key][1])
        return torch.stack(
            [(n if isinstance(n, Tensor) else torch.tensor(n)).float() for n in numbers]
        )

    return torch.stack(list(map(pair, metas))).cpu()


def _original_sizes(call: Call) -> Tensor | None:
    """``Geometry.image_size`` for metas that may hold traced tensors."""
    if any(meta.get(key) is None for meta in call.metas for key in ('ori_shape', 'scale_factor')):
        return None
    sizes = _pairs(call.metas, 'ori_shape').flip(1)
    return sizes if call.rescale else sizes * _pairs(call.metas, 'scale_factor')


def _unpadded(padded: Padded, image: int, device: torch.device) -> Any:
    rows = (padded.labels[image] >= 0).nonzero().reshape(-1)
    return results.of_tensors(*(part[image].index_select(0, rows).to(device) for part in padded))
