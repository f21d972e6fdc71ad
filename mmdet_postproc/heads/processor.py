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
from ..core.options import HeadTraits, Options, Selection, ViewPlan, cached, parse, plan_views
from ..core.options.settings import Fusion
from ..core.select import CPU, Outputs, Scanner, Selected, deliver, trim
from ..core.select.shortlist import attempts, is_final
from ..errors import InputError
from . import compatibility
from .asking import Answer, Request, asking, requests_at
from .bases import Declarations
from .calls import Call, Meta
from .dialect import BATCH, FINISH, IMAGE, PREDICT, results
from .tensors import image_size, to_host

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

    def traits(self, stock: bool = False, **seen: Any) -> HeadTraits:
        """What the head does when the config is silent; or what its ``stock`` base does.

        ``seen`` are the fields that a prediction has shown.
        """
        fields = {**self.profile.traits, **self.family.live_traits(), **seen}
        if self.profile.defaults and not stock:
            fields.update(self.profile.defaults, declared=frozenset(self.profile.defaults))
        return HeadTraits(**fields)

    def cfg(self, given: Any = None) -> Any:
        return getattr(self.head, 'test_cfg', None) if given is None else given

    def options(self, cfg: Any = None, **seen: Any) -> Options:
        """The checked options in force for ``cfg``, or for the head's ``test_cfg`` as it is now."""
        return cached(parse, self.cfg(cfg), self.traits(**seen))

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
        """Choose between an export, a user's override and the fast path."""

        def stock() -> Any:
            return getattr(self.head.postproc_stock(), hook)(*args, **kwargs)

        exporter = 'onnx_export' if hook == 'onnx_export' else compatibility.exporter()
        if exporter is not None:
            from ..export.route import traced

            return traced(self, hook, args, kwargs, exporter)
        for request in requests_at(self.head):
            if hook == (PREDICT if self.is_overridden(BATCH) else BATCH):
                request.replays.append(functools.partial(self.dispatch, hook, args, kwargs))
        if hook == PREDICT:
            return self.must_be_reached(stock) if self.profile.traits['shares_cfg'] else stock()

        family, parameters = self.family, self.family.parameters.get(hook)
        if parameters is None:
            compatibility.require_nothing_skipped(self)
            return stock()
        named = parameters.bind(hook, args, kwargs)
        if hook == FINISH:
            return self._finish_given(named)
        if hook not in (BATCH, IMAGE):
            return getattr(family, hook)(**named)
        call = Call.of(parameters, named)
        if family.leaves_to_stock(call):
            return stock()
        if hook == family.image_hook:
            return self.predict(call._replace(outputs=family.as_batch(call.outputs)))[0]
        if self.is_overridden(IMAGE):
            return family.image_by_image(call, stock)
        return [found for part in family.batches(call) for found in self.predict(part)]

    def predict(self, call: Call) -> list[Any]:
        """From the network's outputs to mmdet's results, for each image."""
        outputs = self.family.outputs(*call.outputs)
        options = self._options_for(call, outputs)
        scanner = Scanner(outputs, len(call.metas))
        if any(map(self.is_overridden, self.family.finishers)):
            images = self._select(call, scanner, options, options.selection)
            return [self._hand_to_user(call, outputs, *image) for image in images]

        # Most candidates can never reach the output, so the best few are tried first. Each try
        # makes a device wait again, and someone who has asked for the candidates wants all.
        device = outputs.cls.levels[0].device
        done: dict[int, Any] = {}
        box_types: dict[int, type] = {}
        wants_all = not call.with_nms or any(r.wants_all for r in requests_at(self.head))
        for selection in attempts(options, 1 if wants_all else 3 if device == CPU else 2):
            images = self._select(call, scanner, options, selection, skip=set(done))
            for image, selected, boxes, own in images:
                meta, labels = call.metas[image], self.family.labels(selected)
                array, sizes = results.rescaled(boxes, meta, call.rescale)
                found = Candidates(array, selected.scores, labels, selected.factors, sizes)
                answer = Answer(found, own, True, None if call.rescale else meta)
                kept = self._run(answer, meta, call.with_nms, device)
                size, stages = selection.nms_pre, own.stages
                if selection is options.selection or is_final(kept, selected, size, stages):
                    done[image] = self._columns(call, outputs, image, selected, own, kept)
                    box_types[image] = type(boxes)
            if len(done) == len(call.metas):
                break
        done = deliver(done, outputs)
        return [
            self.family.completed(results.assembled(done[image], box_types[image]), call, image)
            for image in range(len(done))
        ]

    def _expects_factor(self, outputs: Outputs) -> bool | None:
        """None where only decoding can tell."""
        if outputs.factor is None and (self.family.decodes_factor or self.has_own_decoding()):
            return self.profile.traits.get('has_factor')
        return outputs.factor is not None

    def _options_for(self, call: Call, outputs: Outputs, has_factor: bool | None = None) -> Options:
        has_factor = self._expects_factor(outputs) if has_factor is None else has_factor
        return self.options(call.cfg, has_factor=has_factor, **self.family.seen_traits(outputs))

    def _select(
        self, call: Call, scanner: Scanner, options: Options, selection: Selection, skip: Any = ()
    ) -> Iterator[tuple[int, Selected, Any, Options]]:
        """Each image's number, its candidates, their boxes, and the options in force for them."""
        outputs = scanner.outputs
        has_factor = self._expects_factor(outputs)
        needs_factor = 'fused' in (selection.threshold_on, selection.topk_on)
        decode_first = needs_factor and outputs.factor is None and has_factor is not False
        priors = self.family.priors(call, outputs)
        # A factor from a user's decoding may exceed 1, so the class score bounds nothing.
        is_unbounded = decode_first and self.has_own_decoding()
        fusion = Fusion(exponents=None) if is_unbounded else options.stages.fusion
        for image, selected in enumerate(scanner.scan(selection, fusion)):
            if image in skip:
                continue
            if not decode_first:
                selected = selected.take(trim(selected, selection, options.stages.fusion))
            selected, boxes = self._decode(selected, priors[image], call.metas[image])
            if has_factor != (selected.factors is not None):
                options = self._options_for(call, outputs, selected.factors is not None)
            if decode_first:
                rows = trim(selected, selection, options.stages.fusion)
                selected, boxes = selected.take(rows), boxes[torch.from_numpy(rows)]
            yield image, selected, boxes, options

    def has_own_decoding(self) -> bool:
        method = getattr(self.head.postproc_decode, '__func__', None)
        return method is not Declarations.postproc_decode

    def _decode(self, selected: Selected, priors: Any, meta: Meta) -> tuple[Selected, Any]:
        img_shape = meta.get('img_shape')
        if not self.has_own_decoding():
            array = self.family.decode_arrays(selected, priors, img_shape)
            if array is not None:
                return selected, torch.from_numpy(array)
        picks = self.family.picks(selected, priors, img_shape)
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
    ) -> dict[str, Any]:
        extra = results.extra_fields(options.extra_fields, outputs, selected)
        return {**extra, **self.family.carried(call, outputs, image, selected)}

    def _columns(
        self,
        call: Call,
        outputs: Outputs,
        image: int,
        selected: Selected,
        options: Options,
        kept: Detections,
    ) -> dict[str, Any]:
        """All that an image's result holds, for ``deliver``."""
        columns = results.columns(self.family.reported(kept), call.with_nms)
        if options.extra_fields or self.family.carries_fields:
            columns.update(self._fields(call, outputs, image, selected.take(kept.rows), options))
        return columns

    def _hand_to_user(
        self, call: Call, outputs: Outputs, image: int, selected: Selected, boxes: Any, own: Options
    ) -> Any:
        call = call._replace(cfg=self.cfg(call.cfg))
        fields = deliver({image: self._fields(call, outputs, image, selected, own)}, outputs)[image]
        args, kwargs = results.finish_arguments(call, image, selected, boxes, fields, outputs)
        kwargs.update(self.family.finisher_arguments(call, image))
        with asking([self.head], Request(handed_over=call.metas[image])):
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
        count, rescale = 0 if boxes is None else len(boxes), named.get('rescale', False)
        self._require_rows(FINISH, 'boxes', boxes, count, 2)
        for what, value in dict(scores=scores, labels=labels, factors=factors).items():
            if value is not None or what != 'factors':
                self._require_rows(FINISH, what, value, count, 1)
        array, sizes = results.rescaled(boxes, meta, rescale)
        factors = None if factors is None else to_host(factors)
        found = Candidates(array, to_host(scores), to_host(labels, torch.int64), factors, sizes)
        options = self.options(named.get('cfg'), has_factor=factors is not None)
        handed = [r.handed_over for r in requests_at(self.head) if r.handed_over is not None]
        ours = bool(handed)
        rows = np.arange(count) if ours else compatibility.own_selection_rows(self, found, options)
        meta = {**(handed[-1] if ours else {}), **(meta or {})}
        answer = Answer(found.take(rows), options, ours, None if rescale else meta or None)
        kept = self._run(answer, meta, named.get('with_nms', True), scores.device)
        return results.repacked(kept._replace(rows=rows[kept.rows]), named, scores.device)

    def _run(self, answer: Answer, meta: Meta, with_nms: bool, device: Any) -> Detections:
        if with_nms:
            answer.options.require_nms_key()
        stages, requests = answer.options.stages, requests_at(self.head)
        if requests or stages.box_correction is not None:
            size = image_size(meta, rescaled=answer.unscaled is None)
            answer = answer._replace(candidates=answer.candidates._replace(image_size=size))
        for request in requests:
            request.answers.append(answer)
            request.answered_by = self.head
            if request.stages is not None:
                stages = dataclasses.replace(request.stages, fusion=stages.fusion)
        return pipeline.run(answer.candidates, stages, with_nms, device=device)

    def must_be_reached(self, predict: Callable[[], Any]) -> Any:
        """Run mmdet's method, which calls the hooks. A user's may never come back to the plugin."""
        with asking([self.head], Request(wants_all=False)) as request:
            batch = predict()
        if not request.answers and not compatibility.exporter() and any(map(results.count, batch)):
            compatibility.require_nothing_skipped(self)
        return batch
