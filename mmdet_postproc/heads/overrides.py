"""Prediction for heads that override some of mmdet's hooks. Twins do not use this module."""

from __future__ import annotations

from typing import Any, Callable, Mapping

import numpy as np
import torch

from ..core.geometry import Geometry
from ..core.instances import Instances
from ..core.select import Outputs, deliver
from ..errors import InputError
from . import compatibility
from .calls import Call
from .capture import Capture, CapturedImage, capture_candidates, open_captures
from .hooks import FINISH
from .processor import Decoded, PostProcessor
from .results.installed import results
from .tensors import to_host


def predict_through_override(processor: PostProcessor, call: Call) -> list[results.Result]:
    """Select and decode, and pass each image's candidates to a user's ``_bbox_post_process``."""
    outputs = processor.family.outputs(*call.outputs)
    options = processor.options_for(call, outputs)
    scanner = processor.scanner(call, outputs, options)
    images = processor.select(call, scanner, options, options.selection)
    call = call._replace(cfg=processor.cfg(call.cfg))
    return [_call_override(processor, call, outputs, decoded) for decoded in images]


def _call_override(
    processor: PostProcessor, call: Call, outputs: Outputs, decoded: Decoded
) -> results.Result:
    head, family, (image, selected, boxes, _) = processor.head, processor.family, decoded
    fields = deliver({image: processor.fields(call, outputs, decoded)}, outputs)[image]
    args, kwargs = results.finish_arguments(call, image, selected, boxes, fields, outputs)
    kwargs.update(family.finish_hook_kwargs(call, image))
    with capture_candidates([head], Capture(metas=[call.metas[image]], selected_by_plugin=True)):
        finished = getattr(head, family.finish_hooks[0])(*args, **kwargs)
    if hasattr(finished, 'score_factors'):  # as in an override written for stock YOLOX
        raise InputError(
            f'{type(head).__name__}.{FINISH} left results.score_factors unfused: '
            'let it call super(), or pop that field and multiply the scores by it'
        )
    return finished


def finish_candidates(processor: PostProcessor, arguments: Mapping[str, Any]) -> results.Result:
    """Implement ``_bbox_post_process``: run the stages on candidates from a user's code."""
    boxes, scores, labels, factors, meta = results.unpack_candidates(arguments)
    count, rescale = 0 if boxes is None else len(boxes), arguments.get('rescale', False)
    processor.require_rows(FINISH, 'boxes', boxes, count, 2)
    for name, value in dict(scores=scores, labels=labels, factors=factors).items():
        if value is not None or name != 'factors':
            processor.require_rows(FINISH, name, value, count, 1)

    captures = [capture for capture in open_captures(processor.head) if capture.selected_by_plugin]
    captured_meta = captures[-1].metas[0] if captures and captures[-1].metas else {}
    array, sizes = results.rescaled(boxes, meta, rescale)
    candidates = Instances(
        array,
        to_host(scores),
        to_host(labels, torch.int64),
        None if factors is None else to_host(factors),
        sizes=sizes,
        geometry=Geometry.from_meta({**captured_meta, **(meta or {})}, rescale),
    )
    options = processor.options(arguments.get('cfg'), has_factor=factors is not None)
    rows = (
        np.arange(count)
        if captures
        else compatibility.filter_custom_selection(processor, candidates, options)
    )
    image = CapturedImage(candidates[rows], options, bool(captures))
    kept = processor.run(image, arguments.get('with_nms', True), scores.device)
    return results.repacked(kept.replace(indices=rows[kept.indices]), arguments, scores.device)


def predict_and_check(
    processor: PostProcessor, predict: Callable[[], list[results.Result]]
) -> list[results.Result]:
    """Run mmdet's ``predict``, and raise if an override bypassed the plugin's options."""
    with capture_candidates([processor.head], Capture(all_candidates=False)) as capture:
        batch = predict()
    if not capture.images and not compatibility.exporter() and any(map(results.count, batch)):
        compatibility.require_no_ignored_options(processor)
    return batch
