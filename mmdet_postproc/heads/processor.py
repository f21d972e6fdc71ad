"""The post-processing of one head. A mixin hands mmdet's calls to it, and does nothing else."""

from __future__ import annotations

import dataclasses
import functools
import importlib
from typing import Any, Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from ..core import pipeline
from ..core.candidates import Candidates, Detections
from ..core.options import HeadTraits, Options, ViewPlan, cached, parse, plan_views
from ..core.select import Outputs, Selected, scan, trim
from ..errors import InputError, OptionError
from . import compatibility
from .asking import Answer, Request, asking, requests_at
from .bases import Declarations
from .calls import Call, Meta
from .dialect import BATCH, FINISH, IMAGE, PREDICT, results
from .family import Picks
from .tensors import to_host

_handing_over: set[Any] = set()


def hand_over(hook: str) -> Callable[..., Any]:
    """A method for a mixin, under the name ``hook`` and with the stock method's arguments."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return PostProcessor(self).dispatch(hook, args, kwargs)

    method.__name__ = method.__qualname__ = hook
    if hasattr(torch, 'compile'):  # keep it out of the method and all that it calls
        method = functools.wraps(method)(importlib.import_module('torch._dynamo').disable(method))
    _handing_over.add(method)
    return method


class PostProcessor:
    """It holds no state of its own, so make one for a head whenever you need it."""

    def __init__(self, head: Any) -> None:
        self.head, self.profile = head, head.postproc_profile
        self.family = self.profile.family(head)

    def traits(self, has_factor: bool | None = None, stock: bool = False) -> HeadTraits:
        """What the head does when the config is silent; or what its ``stock`` base does."""
        fields = {**self.profile.traits, **self.family.live_traits()}
        if self.profile.defaults and not stock:
            fields.update(self.profile.defaults, declared=frozenset(self.profile.defaults))
        if has_factor is not None:
            fields['has_factor'] = has_factor
        return HeadTraits(**fields)

    def cfg(self, given: Any = None) -> Any:
        return getattr(self.head, 'test_cfg', None) if given is None else given

    def options(self, cfg: Any = None, has_factor: bool | None = None) -> Options:
        """The checked options in force for ``cfg``, or for the head's ``test_cfg`` as it is now."""
        return cached(parse, self.cfg(cfg), self.traits(has_factor))

    def view_plan(self, tta_cfg: Any, key: str) -> ViewPlan:
        return cached(plan_views, (self.cfg(), tta_cfg), self.traits(), key)

    def check(self) -> None:
        self.options()
        if 'tta_cfg' in (self.cfg() or {}):
            self.view_plan(self.cfg()['tta_cfg'], 'test_cfg.tta_cfg')

    def is_overridden(self, hook: str) -> bool:
        """Whether anything but the mixin's method would run, be it a subclass's or a patch."""
        return getattr(getattr(self.head, hook), '__func__', None) not in _handing_over

    def dispatch(self, hook: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Choose between mmdet's own code for an export, a user's override and the fast path."""
        exporter = 'onnx_export' if hook == 'onnx_export' else compatibility.exporter()
        if exporter is not None:
            given = [a for a in (*args, kwargs.get('cfg')) if compatibility.is_test_cfg(a)]
            compatibility.require_exportable(self, self.cfg(*given[-1:]), exporter)
            return getattr(self.head.postproc_stock(), hook)(*args, **kwargs)
        for request in requests_at(self.head):
            if hook == (PREDICT if self.is_overridden(BATCH) else BATCH):
                request.replays.append(functools.partial(self.dispatch, hook, args, kwargs))
        if hook == PREDICT:
            return self._predict_from_features(args, kwargs)

        parameters = self.family.parameters[hook]
        named = parameters.bind(hook, args, kwargs)
        if hook == FINISH:
            return self._finish_given(named)
        if hook not in (BATCH, IMAGE):
            return getattr(self.family, hook)(**named)
        call = Call.of(parameters, named, one_image=hook == IMAGE)
        if hook == IMAGE:
            return self.predict(call)[0]
        return self.family.image_by_image(call) if self.is_overridden(IMAGE) else self.predict(call)

    def predict(self, call: Call) -> list[Any]:
        """From the network's outputs to mmdet's results, for each image."""
        family, batch = self.family, []
        outputs = family.outputs(*call.outputs)
        device = outputs.cls.levels[0].device
        users_finish = any(map(self.is_overridden, family.finishers))
        for image, (selected, boxes, options) in enumerate(self._select(call, outputs)):
            if users_finish:
                fields = self._fields(call, outputs, image, selected, options)
                batch.append(self._hand_to_user(call, image, selected, boxes, fields, outputs))
                continue
            # Otherwise the candidates never become tensors.
            array, sizes = results.rescaled(boxes, call.metas[image], call.rescale)
            found = Candidates(array, selected.scores, selected.labels, selected.factors, sizes)
            kept = self._run(found, options, call.with_nms, device, by_plugin=True)
            fields = {}
            if options.extra_fields or family.carries_fields:
                fields = self._fields(call, outputs, image, selected.take(kept.rows), options)
            packed = results.packed(kept, boxes, fields, call.with_nms, device)
            batch.append(family.completed(packed, call, image))
        return batch

    def _select(self, call: Call, outputs: Outputs) -> Iterator[tuple[Selected, Any, Options]]:
        """The candidates of each image, their boxes, and the options in force for them."""
        has_factor: bool | None = outputs.factor is not None
        if not has_factor and (self.family.decodes_factor or self.has_own_decoding()):
            has_factor = self.profile.traits.get('has_factor')  # None: only decoding can tell
        options = self.options(call.cfg, has_factor)
        selection = options.selection
        needs_factor = 'fused' in (selection.threshold_on, selection.topk_on)
        decode_first = needs_factor and outputs.factor is None and has_factor is not False

        batch = scan(outputs, selection, options.stages.fusion, len(call.metas))
        for selected, meta, priors in zip(batch, call.metas, self.family.priors(call, outputs)):
            if not decode_first:
                selected = selected.take(trim(selected, selection, options.stages.fusion))
            selected, boxes = self._decode(selected, priors, meta)
            if has_factor != (selected.factors is not None):
                options = self.options(call.cfg, selected.factors is not None)
            if decode_first:
                rows = trim(selected, selection, options.stages.fusion)
                selected, boxes = selected.take(rows), boxes[torch.from_numpy(rows)]
            yield selected, boxes, options

    def has_own_decoding(self) -> bool:
        method = getattr(self.head.postproc_decode, '__func__', None)
        return method is not Declarations.postproc_decode

    def _decode(self, selected: Selected, priors: Any, meta: Meta) -> tuple[Selected, Any]:
        tensors = map(torch.from_numpy, (selected.preds, selected.levels, priors.strides))
        picks = Picks._make((priors.at(selected), *tensors, meta.get('img_shape')))
        boxes, count = self.head.postproc_decode(picks), len(selected.scores)
        if isinstance(boxes, tuple) and len(boxes) == 2:
            boxes, factors = boxes
            self._require_rows('postproc_decode', 'factors', factors, count, 1)
            selected = selected._replace(factors=to_host(factors))
        self._require_rows('postproc_decode', 'boxes', boxes, count, 2)
        return selected, boxes

    def _require_rows(self, hook: str, what: str, value: Any, count: int, dims: int) -> None:
        tensor = getattr(value, 'tensor', value)  # of mmdet 3's box types
        shape = tuple(tensor.shape) if isinstance(tensor, Tensor) else ()
        if len(shape) != dims or shape[0] != count or min(shape[1:], default=4) < 4:
            wanted = f'({count}, 4)' if dims == 2 else f'({count},)'
            raise InputError(
                f'the {what} at {type(self.head).__name__}.{hook} must be a tensor of the shape '
                f'{wanted}, with a row for each candidate, not {shape or type(value).__name__}'
            )

    def _fields(
        self, call: Call, outputs: Outputs, image: int, selected: Selected, options: Options
    ) -> dict[str, Tensor]:
        extra = results.extra_fields(options.extra_fields, outputs, image, selected)
        return {**extra, **self.family.carried(call, outputs, image, selected)}

    def _hand_to_user(
        self, call: Call, image: int, selected: Selected, boxes: Any, fields: Any, outputs: Outputs
    ) -> Any:
        call = call._replace(cfg=self.cfg(call.cfg))
        args, kwargs = results.finish_arguments(call, image, selected, boxes, fields, outputs)
        kwargs.update(self.family.finisher_arguments(call, image))
        with asking([self.head], Request(is_handing_over=True)):
            finished = getattr(self.head, self.family.finishers[0])(*args, **kwargs)
        if hasattr(finished, 'score_factors'):  # as in an override written for stock YOLOX
            raise InputError(
                f'{type(self.head).__name__}.{FINISH} left results.score_factors unfused: '
                'let it call super(), or pop that field and multiply the scores by it'
            )
        return finished

    def _finish_given(self, named: dict[str, Any]) -> Any:
        """The stages after decoding, on candidates that a user's code passes in."""
        boxes, scores, labels, factors, meta = results.given_candidates(named)
        count, with_nms = 0 if boxes is None else len(boxes), named.get('with_nms', True)
        self._require_rows(FINISH, 'boxes', boxes, count, 2)
        for what, value in dict(scores=scores, labels=labels, factors=factors).items():
            if value is not None or what != 'factors':
                self._require_rows(FINISH, what, value, count, 1)
        array, sizes = results.rescaled(boxes, meta, named.get('rescale', False))
        factors = None if factors is None else to_host(factors)
        found = Candidates(array, to_host(scores), to_host(labels, torch.int64), factors, sizes)
        options = self.options(named.get('cfg'), factors is not None)
        ours = any(request.is_handing_over for request in requests_at(self.head))
        rows = np.arange(count) if ours else compatibility.own_selection_rows(self, found, options)
        kept = self._run(found.take(rows), options, with_nms, scores.device, ours)
        return results.repacked(kept._replace(rows=rows[kept.rows]), named, scores.device)

    def _run(
        self, found: Candidates, options: Options, with_nms: bool, device: Any, by_plugin: bool
    ) -> Detections:
        if with_nms and not options.has_nms_key:
            raise OptionError('test_cfg has no nms: give one, or nms=None to skip suppression')
        stages = options.stages
        for request in requests_at(self.head):
            request.answers.append(Answer(self.head, found, options, by_plugin))
            if request.stages is not None:
                stages = dataclasses.replace(request.stages, fusion=stages.fusion)
        return pipeline.run(found, stages, with_nms, device=device)

    def _predict_from_features(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        """mmdet's own method, which calls the hooks. A user's may never come back to the plugin."""
        stock = getattr(self.head.postproc_stock(), PREDICT)
        if not self.profile.traits['shares_cfg']:
            return stock(*args, **kwargs)
        with asking([self.head], Request()) as request:
            batch = stock(*args, **kwargs)
        if not request.answers and any(map(results.count, batch)):
            compatibility.require_nothing_skipped(self)
        return batch
