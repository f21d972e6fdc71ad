"""The mixins' methods, which pass mmdet's calls to tracing, an override or the processor."""

from __future__ import annotations

import functools
import importlib
from typing import Any, Callable

import torch
from torch import nn

from . import compatibility, overrides
from .calls import Call
from .capture import open_captures
from .head_options import PLUGIN_METHODS
from .hooks import BATCH, FINISH, IMAGE, PREDICT
from .processor import PostProcessor
from .results.installed import results


def plugin_method(hook: str) -> Callable[..., Any]:
    """Create the mixin method named ``hook``. It takes the stock method's arguments."""

    def method(self: nn.Module, *args: object, **kwargs: object) -> Any:
        return _dispatch(PostProcessor(self), hook, args, kwargs)

    method.__name__ = method.__qualname__ = hook
    if hasattr(torch, 'compile'):  # exclude the method and its callees from compilation
        method = functools.wraps(method)(importlib.import_module('torch._dynamo').disable(method))
    PLUGIN_METHODS.add(method)
    return method


def _dispatch(processor: PostProcessor, hook: str, args: tuple, kwargs: dict[str, object]) -> Any:
    def stock() -> Any:
        return getattr(processor.head.postproc_stock(), hook)(*args, **kwargs)

    exporter = 'onnx_export' if hook == 'onnx_export' else compatibility.exporter()
    if exporter is not None:
        from .tracing.route import traced  # slow to import, and only needed for export

        return traced(processor, hook, args, kwargs, exporter)
    for capture in open_captures(processor.head):
        if hook == (PREDICT if processor.is_overridden(BATCH) else BATCH):
            capture.replays.append(functools.partial(_dispatch, processor, hook, args, kwargs))
    if hook == PREDICT:  # it runs the network, and then calls BATCH
        has_overrides = processor.profile.traits['shares_cfg']
        return overrides.predict_and_check(processor, stock) if has_overrides else stock()

    parameters = processor.family.parameters.get(hook)
    if parameters is None:  # a hook that this kind of head never calls by itself
        compatibility.require_no_ignored_options(processor)
        return stock()
    arguments = parameters.bind(hook, args, kwargs)
    if hook in (BATCH, IMAGE):
        return _from_outputs(processor, hook, Call.of(parameters, arguments), stock)
    if hook == FINISH:
        return overrides.finish_candidates(processor, arguments)
    return getattr(processor.family, hook)(**arguments)


def _from_outputs(processor: PostProcessor, hook: str, call: Call, stock: Callable[[], Any]) -> Any:
    family = processor.family
    if family.uses_stock_method(call):
        return stock()
    if hook == family.image_hook:
        return _predict(processor, call._replace(outputs=family.as_batch(call.outputs)))[0]
    if processor.is_overridden(IMAGE):
        return family.predict_per_image(call, stock)
    return [result for part in family.batches(call) for result in _predict(processor, part)]


def _predict(processor: PostProcessor, call: Call) -> list[results.Result]:
    if any(map(processor.is_overridden, processor.family.finish_hooks)):
        return overrides.predict_through_override(processor, call)
    return processor.predict(call)
