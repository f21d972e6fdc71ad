"""One prediction, from the network's outputs to mmdet's results. It reads from top to bottom."""

from __future__ import annotations

from typing import TYPE_CHECKING, Container, Iterator, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core import pipeline
from ..core.geometry import Geometry
from ..core.instances import Instances
from ..core.options import Options, Selection
from ..core.select import CPU, Outputs, Rows, Scanner, Selected, deliver, shortlist, trim
from ..core.stages.fusion import Fusion
from ..errors import InputError
from .calls import Call, Meta
from .capture import CapturedImage, open_captures, record
from .head_options import HeadOptions
from .results.installed import results
from .tensors import to_host

if TYPE_CHECKING:
    from .family import Priors


class Decoded(NamedTuple):
    """The candidates of one image of a batch."""

    image: int
    selected: Selected
    #: (n, 4) or wider, in the input's pixels. On mmdet 3 it may be one of its box types.
    boxes: Tensor
    options: Options


class PostProcessor(HeadOptions):
    """The post-processing of one head."""

    def predict(self, call: Call) -> list[results.Result]:
        """Select, decode, run the stages and return mmdet's result for each image."""
        outputs = self.family.outputs(*call.outputs)
        options, device = self.options_for(call, outputs), outputs.cls.levels[0].device
        scanner, box_types = self.scanner(call, outputs, options), {}
        columns: dict[int, dict[str, np.ndarray | Rows]] = {}
        for selection in self._selections(call, options, device):
            for decoded in self.select(call, scanner, options, selection, skip=set(columns)):
                image, selected, _, image_options = decoded
                candidates = self._candidates(call, decoded)
                kept = self.run(
                    CapturedImage(candidates, image_options, True), call.with_nms, device
                )
                if shortlist.is_final(kept, selected, selection, image_options):
                    columns[image] = self._columns(call, outputs, decoded, kept)
                    box_types[image] = type(decoded.boxes)
            if len(columns) == len(call.metas):
                break
        tensors = deliver(columns, outputs)
        return [
            self.family.finalize(results.assembled(tensors[image], box_types[image]), call, image)
            for image in range(len(tensors))
        ]

    def options_for(self, call: Call, outputs: Outputs, has_factor: bool | None = None) -> Options:
        """The options for a call, with the traits that only its outputs reveal."""
        has_factor = self._expects_factor(outputs) if has_factor is None else has_factor
        return self.options(call.cfg, has_factor=has_factor, **self.family.output_traits(outputs))

    def scanner(self, call: Call, outputs: Outputs, options: Options) -> Scanner:
        """The scanner for ``select``, over the classes that the options keep."""
        if options.stages.class_filter is not None:
            outputs.check(len(call.metas))
            outputs = options.stages.class_filter.filter_outputs(outputs)
        return Scanner(outputs, len(call.metas))

    def _expects_factor(self, outputs: Outputs) -> bool | None:
        """Whether there is a score factor; None if that is known only after decoding."""
        if outputs.factor is None and (self.family.decodes_factor or self.has_custom_decoding()):
            return self.profile.traits.get('has_factor')
        return outputs.factor is not None

    def _selections(
        self, call: Call, options: Options, device: torch.device
    ) -> tuple[Selection, ...]:
        """Most candidates can never reach the output, so a shortlist of the best is tried first."""
        captures = open_captures(self.head)
        if not call.with_nms or any(capture.all_candidates for capture in captures):
            return (options.selection,)
        return shortlist.attempts(options, 3 if device == CPU else 2)  # each synchronises a GPU

    def select(
        self,
        call: Call,
        scanner: Scanner,
        options: Options,
        selection: Selection,
        skip: Container[int] = (),
    ) -> Iterator[Decoded]:
        """Apply ``score_thr`` and ``nms_pre`` to each image but those to ``skip``, and decode."""
        outputs, class_filter = scanner.outputs, options.stages.class_filter
        has_factor = self._expects_factor(outputs)
        needs_factor = 'fused' in (selection.threshold_on, selection.topk_on)
        decode_first = needs_factor and outputs.factor is None and has_factor is not False
        priors = self.family.priors(call, outputs)
        # A factor from a user's decoding may exceed 1, so the class score bounds nothing.
        is_unbounded = decode_first and self.has_custom_decoding()
        fusion = Fusion(exponents=None) if is_unbounded else options.stages.fusion
        for image, selected in enumerate(scanner.scan(selection, fusion)):
            if image in skip:
                continue
            if class_filter is not None:
                selected = class_filter.with_labels(selected)
            if not decode_first:
                selected = selected.take(trim(selected, selection, options.stages.fusion))
            selected, boxes = self._decode(selected, priors[image], call.metas[image])
            if has_factor != (selected.factors is not None):
                options = self.options_for(call, outputs, selected.factors is not None)
            if decode_first:
                rows = trim(selected, selection, options.stages.fusion)
                selected, boxes = selected.take(rows), boxes[torch.from_numpy(rows)]
            yield Decoded(image, selected, boxes, options)

    def _decode(self, selected: Selected, priors: Priors, meta: Meta) -> tuple[Selected, Tensor]:
        img_shape = meta.get('img_shape')
        if not self.has_custom_decoding():
            array = self.family.decode_arrays(selected, priors, img_shape)
            if array is not None:
                return selected, torch.from_numpy(array)
        picks = self.family.picks(selected, priors, img_shape)
        boxes, count = self.head.postproc_decode(picks), len(selected.scores)
        if isinstance(boxes, tuple) and len(boxes) == 2:
            boxes, factors = boxes
            self.require_rows('postproc_decode', 'factors', factors, count, 1)
            selected = selected._replace(factors=to_host(factors))
        self.require_rows('postproc_decode', 'boxes', boxes, count, 2)
        return selected, boxes

    def _candidates(self, call: Call, decoded: Decoded) -> Instances:
        meta, selected = call.metas[decoded.image], decoded.selected
        boxes, sizes = results.rescaled(decoded.boxes, meta, call.rescale)
        labels, geometry = self.family.labels(selected), Geometry.from_meta(meta, call.rescale)
        return Instances(
            boxes, selected.scores, labels, selected.factors, sizes=sizes, geometry=geometry
        )

    def run(self, image: CapturedImage, with_nms: bool, device: torch.device) -> Instances:
        """Run the pipeline on one image's candidates."""
        if with_nms:
            image.options.require_nms_key()
        return pipeline.run(image.candidates, record(self.head, image), with_nms, device=device)

    def _columns(
        self, call: Call, outputs: Outputs, decoded: Decoded, kept: Instances
    ) -> dict[str, np.ndarray | Rows]:
        """All that an image's result holds, for ``deliver``."""
        columns = results.columns(self.family.adjust_kept(kept), call.with_nms)
        if decoded.options.extra_fields or self.family.carries_fields:
            survivors = decoded._replace(selected=decoded.selected.take(kept.indices))
            columns.update(self.fields(call, outputs, survivors))
        return columns

    def fields(
        self, call: Call, outputs: Outputs, decoded: Decoded
    ) -> dict[str, np.ndarray | Rows]:
        """``extra_fields``, and the fields that the head's family carries with each box."""
        image, selected, _, options = decoded
        extra = results.extra_fields(options.extra_fields, outputs, selected)
        return {**extra, **self.family.carried_fields(call, outputs, image, selected)}

    def require_rows(self, hook: str, what: str, value: object, count: int, dims: int) -> None:
        """Refuse a value from a user's ``hook`` that is not a tensor of ``count`` rows."""
        tensor = getattr(value, 'tensor', value)  # of mmdet 3's box types
        shape = tuple(tensor.shape) if isinstance(tensor, Tensor) else ()
        if len(shape) != dims or shape[0] != count or min(shape[1:], default=4) < 4:
            wanted = f'({count}, 4)' if dims == 2 else f'({count},)'
            raise InputError(
                f'the {what} at {type(self.head).__name__}.{hook} must be a tensor of the shape '
                f'{wanted}, with a row for each candidate, not {shape or type(value).__name__}'
            )
