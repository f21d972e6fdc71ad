"""Route a traced call to the plugin's graph, or to mmdet's code if that loses no option."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Mapping, Sequence

import torch
from torch import Tensor

from ...core.select import Outputs
from ...errors import OptionError
from .. import compatibility
from ..calls import Call, Meta, Parameters
from ..capture import Capture, capture_candidates, open_captures
from ..dense.base import Dense
from ..dense.families import RPN
from ..family import Family
from ..head_options import HeadOptions
from ..hooks import BATCH, METAS, PREDICT
from ..results.installed import results
from ..roi.box_families import Boxes
from ..rows import ABSENT, as_field
from . import backends
from .batch import Frames, Padded, detect

if TYPE_CHECKING:
    from mmengine.structures import InstanceData

#: The meta key under which the ``export`` command passes the ``Frames`` of a whole batch.
FRAMES = 'postproc_frames'


def obstacles(processor: HeadOptions, cfg: Mapping[str, Any] | None = None) -> list[str]:
    """List what the plugin's graph does not support about a head.

    Args:
        processor: The head's options.
        cfg: The config to check. Defaults to the head's ``test_cfg``.

    Returns:
        One description per unsupported feature, with the reason. Empty if the head can be exported.
    """
    family, options = processor.family, processor.options(cfg)
    options.require_nms_key()
    reasons = options.unexportable()
    if family.carries_fields:
        reasons.append('masks (the graph gives only boxes, scores and labels)')
    if family.takes_classes_from_prompt:
        reasons.append('a text prompt (the graph takes only images)')
    overridden = filter(processor.is_overridden, (family.image_hook, *family.finish_hooks))
    return reasons + [
        f'its own {hook} (move the decoding into postproc_decode)' for hook in overridden
    ]


def traced(
    processor: HeadOptions, hook: str, args: tuple, kwargs: dict[str, object], exporter: str
) -> object:
    """Handle a call of ``hook`` while ``exporter`` is tracing the model."""
    stock = getattr(processor.head.postproc_stock(), hook)
    configs: list[Any] = list(filter(compatibility.is_test_cfg, (*args, *kwargs.values())))
    cfg = processor.cfg(*configs[-1:])
    if hook == PREDICT:  # it calls BATCH, but an override may not call super()
        with capture_candidates([processor.head], Capture()) as capture:
            batch = stock(*args, **kwargs)
        if not capture.replays:
            reasons = [f'its own {BATCH} (let it call super())']
            compatibility.require_exportable(processor, cfg, exporter, reasons)
        return batch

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
        if not call.with_nms:
            reasons.append('with_nms=False (the graph returns final detections)')
        if isinstance(processor.family, Boxes) and exporter != 'mmdeploy':
            reasons.append('an RoI head (export it with mmdeploy)')
        if isinstance(processor.family, Boxes) and not reasons:
            compatibility.require_same_proposals(processor, cfg)
        if not reasons:
            try:
                return _trace_for_exporter(processor, call, exporter)
            except OptionError as error:  # untraceable decoding: try the stock export
                reasons = [str(error)]
    compatibility.require_exportable(processor, cfg, exporter, reasons)
    return stock(*args, **kwargs)


def _call(processor: HeadOptions, hook: str, args: tuple, kwargs: dict[str, object]) -> Call | None:
    """Bind the arguments. Return None for a hook that the plugin's graph does not replace."""
    family = processor.family
    if hook == BATCH:
        parameters = family.parameters[hook]
        return Call.of(parameters, parameters.bind(hook, args, kwargs))
    # mmdet 2's exporter also supports TensorRT, so use it unless it would lose an option.
    is_supported = (
        hook == 'onnx_export' and isinstance(family, Dense) and not isinstance(family, RPN)
    )
    if not (is_supported and compatibility.lost_in_stock_export(processor, processor.cfg(), hook)):
        return None
    outputs = family.parameters[BATCH].outputs
    # The detector passes None for the factors of a head that has none.
    placeholder = ['no_factors'] if len(outputs) == 2 else []
    names = (*outputs, *placeholder, METAS, 'with_nms')
    arguments = Parameters(names).bind(hook, args, kwargs)
    metas = [dict(img_shape=arguments[METAS][0]['img_shape_for_onnx'])]
    return Call.of(family.parameters[BATCH], {**arguments, METAS: metas})


def _trace_for_exporter(processor: HeadOptions, call: Call, exporter: str) -> object:
    """Trace the plugin's graph on the CPU, and move the results to the model's device."""
    family = processor.family
    if exporter == 'trace':
        (call,) = family.batches(call)
        scales = _pairs(call.metas, 'scale_factor') if call.rescale else None
        frames = Frames(_pairs(call.metas, 'img_shape'), scales, _original_sizes(call))
        outputs = family.outputs(*call.outputs)
        padded, device = detect(processor, call, outputs, frames), outputs.cls.levels[0].device
        images = range(len(call.metas))
        return [family.finalize(_unpadded(padded, i, device), call, i) for i in images]

    # One meta describes the whole batch, and the boxes stay in the input's pixels.
    if call.metas[0].get('img_shape') is None:
        call = call._replace(
            metas=next(capture.metas for capture in open_captures(processor.head) if capture.metas)
        )
    is_roi = isinstance(family, Boxes)
    outputs = _roi_outputs(family, *call.outputs) if is_roi else family.outputs(*call.outputs)
    padded = detect(processor, call, outputs, Frames(_pairs(call.metas[:1], 'img_shape'), None))
    return tuple(part.to(outputs.cls.levels[0].device) for part in padded)


def _roi_outputs(family: Family, rois: Tensor, logits: Tensor, preds: Tensor) -> Outputs:
    """Convert mmdeploy's (batch, RoIs, k) tensors, which are padded with zero-size RoIs."""
    as_one = family.outputs(*([part.flatten(0, 1)] for part in (rois, logits, preds)))
    scores, boxes = (
        field.levels[0].permute(0, 2, 3, 1).reshape(*rois.shape[:2], int(field.levels[0].shape[1]))
        for field in as_one[:2]
    )
    scores = torch.where(rois[:, :, 3:4] > rois[:, :, 1:2], scores, torch.tensor(ABSENT).to(scores))
    return as_one._replace(cls=as_field(scores, as_one.cls.window), preds=as_field(boxes))


def _pairs(metas: Sequence[Meta], key: str) -> Tensor:
    """Stack the first two numbers under ``key`` of each meta. They may be traced tensors."""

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


def _unpadded(padded: Padded, image: int, device: torch.device) -> InstanceData | tuple:
    rows = (padded.labels[image] >= 0).nonzero().reshape(-1)
    return results.of_tensors(*(part[image].index_select(0, rows).to(device) for part in padded))
