"""The part of ``PostProcMixin`` that is the same on every mmdet version."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar, Iterator, Mapping, NamedTuple, Sequence

import numpy as np
import torch
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from torch import Tensor

from ..core import pipeline
from ..core.candidates import Candidates, Detections
from ..core.options import HeadTraits, Options, cached, parse
from ..core.options.values import choice
from ..core.select import Field, Outputs, scan, settle
from ..errors import OptionError
from ..stack import MMDET2
from . import context, export
from .catalog import HAS_FACTOR, is_stock, stock_names
from .coders import decode_boxes
from .convert import to_host
from .lineage import HOOKS, HeadMeta, users_classes
from .own_selection import finish_selection
from .priors import priors_for

_SHAPE_OUTPUTS = {'forward', 'forward_single', 'postproc_decode', *HOOKS}


class Picks(NamedTuple):
    """The selected candidates of one image, for ``postproc_decode``. Tensors are on the CPU."""

    priors: Any  # (n, 2) points or (n, 4) anchors, as the head's prior generator gives them
    preds: Tensor  # (n, k) float32: each prior's channels of the box prediction maps
    levels: Tensor  # (n,) int64
    level_strides: Tensor  # (levels, 2) float32: x and y
    img_shape: Sequence[int]

    @property
    def strides(self) -> Tensor:
        """(n, 2): the x and y stride of each candidate's level."""
        return self.level_strides.index_select(0, self.levels)


class Found(NamedTuple):
    """The selected and decoded candidates of one image, on the host."""

    boxes: Any  # a tensor, or mmdet's BaseBoxes
    scores: np.ndarray
    factors: np.ndarray | None
    places: np.ndarray  # (n, 3): level, prior within the level, label

    @property
    def labels(self) -> np.ndarray:
        return self.places[:, 2].copy()


class Engine(BaseDenseHead, metaclass=HeadMeta):
    #: How the class maps become scores: 'sigmoid', 'softmax' (background last) or 'none' (they
    #: are scores already). None follows the head's ``use_sigmoid_cls``.
    postproc_activation: ClassVar[str | None] = None
    #: The head's own values of the fields of ``HeadTraits``, such as ``dict(fusion='sqrt')``.
    postproc_defaults: ClassVar[Mapping[str, Any]] = {}

    _postproc_stack_traits: ClassVar[Mapping[str, Any]] = {}
    _postproc_entry: ClassVar[str] = 'get_bboxes' if MMDET2 else 'predict_by_feat'
    _postproc_traits: ClassVar[HeadTraits]
    _postproc_stock_entry: ClassVar[tuple[type, Any]]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.postproc_activation is not None:
            key = f'{cls.__name__}.postproc_activation'
            choice(key, cls.postproc_activation, ('sigmoid', 'softmax', 'none'))
        theirs = {name for base in users_classes(cls) for name in vars(base)}
        known = (HAS_FACTOR[name] for name in stock_names(cls) if name in HAS_FACTOR)
        traits = {
            'has_factor': None if theirs & _SHAPE_OUTPUTS else next(known, None),
            'shares_cfg': not theirs.isdisjoint(HOOKS),
            **cls._postproc_stack_traits,
        }
        for base in reversed(cls.__mro__):
            traits.update(vars(base).get('postproc_defaults', {}))
        cls._postproc_traits = HeadTraits(**traits)
        entry = cls._postproc_entry
        owner = next(base for base in cls.__mro__ if is_stock(base) and entry in vars(base))
        cls._postproc_stock_entry = (owner, vars(owner)[entry])

    def postproc_decode(self, picks: Picks) -> Any:
        """Return the boxes of the selected candidates. Override this for another box coding.

        A head whose score factor comes out of decoding returns ``(boxes, factors)``.
        """
        return decode_boxes(self.bbox_coder, picks.priors, picks.preds, picks.img_shape)

    def postproc_traits(self, has_factor: bool | None = None) -> HeadTraits:
        traits = self._postproc_traits
        return traits._replace(
            has_factor=traits.has_factor if has_factor is None else has_factor,
            num_classes=getattr(self, 'num_classes', None),
        )

    def postproc_options(self, cfg: Any = None, has_factor: bool | None = None) -> Options:
        """The checked options in force for ``cfg``, or for the head's ``test_cfg`` as it is now."""
        if cfg is None:
            cfg = getattr(self, 'test_cfg', None)
        return cached(parse, cfg, self.postproc_traits(has_factor))

    def _postproc_generator(self) -> Any:
        return self.prior_generator

    def _postproc_outputs(
        self,
        cls_maps: Sequence[Tensor],
        pred_maps: Sequence[Tensor],
        factor_maps: Sequence[Tensor | None] | None = None,
    ) -> Outputs:
        factors = [level for level in factor_maps or () if level is not None]
        return Outputs(
            Field(cls_maps),
            Field(pred_maps),
            Field(factors) if factors else None,
            self.cls_out_channels,
            self.postproc_activation or self._postproc_own_activation(),
            getattr(self, 'num_classes', None),
        )

    def _postproc_own_activation(self) -> Any:
        return 'sigmoid' if getattr(self, 'use_sigmoid_cls', True) else 'softmax'

    def _postproc_select(
        self,
        outputs: Outputs,
        metas: Sequence[Mapping[str, Any]],
        cfg: Any,
        given_priors: Sequence[Any] | None,
    ) -> Iterator[tuple[Found, Options]]:
        """Select and decode, image by image."""
        scanned = outputs.factor is not None
        # Where decoding may bring a factor, only the first decoded image can tell.
        expected = scanned or self._postproc_traits.has_factor
        if not scanned and type(self).postproc_decode is Engine.postproc_decode:
            expected = False
        options = self.postproc_options(cfg, expected)
        selection = options.selection
        decode_first = not scanned and expected is not False
        decode_first &= 'fused' in (selection.threshold_on, selection.topk_on)
        priors = priors_for(self._postproc_generator(), outputs, given_priors)

        def decode(places: np.ndarray, preds: np.ndarray, meta: Any, factors: Any) -> Any:
            tensors = [torch.from_numpy(array) for array in (preds, places[:, 0], priors.strides)]
            picks = Picks._make((priors.at(places), *tensors, meta.get('img_shape')))
            boxes = self.postproc_decode(picks)
            if isinstance(boxes, tuple):
                boxes, factors = boxes[0], to_host(boxes[1])
            return boxes, factors

        batch = scan(outputs, selection, options.stages.fusion, len(metas))
        for meta, (places, scores, factors, preds) in zip(metas, batch):
            if decode_first:
                boxes, factors = decode(places, preds, meta, None)
                options = self.postproc_options(cfg, factors is not None)
            rows = settle(places, scores, factors, selection, options.stages.fusion)
            places, factors = places.take(rows, 0), None if factors is None else factors[rows]
            if decode_first:
                boxes = boxes[torch.from_numpy(rows)]
            else:
                boxes, factors = decode(places, preds.take(rows, 0), meta, factors)
            if expected != (factors is not None):
                options = self.postproc_options(cfg, factors is not None)
            yield Found(boxes, scores[rows], factors, places), options

    def _postproc_run(
        self,
        candidates: Candidates,
        options: Options,
        with_nms: bool,
        device: torch.device,
        selected_by_plugin: bool,
    ) -> Detections:
        """Run the pipeline on the rescaled candidates of one image."""
        if with_nms and not options.has_nms_key:
            raise OptionError('test_cfg has no nms: give one, or nms=None to skip suppression')
        for records in context.recorders.get():
            records.append(context.Record(candidates, options, selected_by_plugin))
        stages, view = options.stages, context.view.get()
        if view is not None and view.head is self:
            stages = dataclasses.replace(view.stages, fusion=stages.fusion)
        if selected_by_plugin:
            return pipeline.run(candidates, stages, with_nms, device=device)
        rows = finish_selection(self, candidates, options)
        result = pipeline.run(candidates.take(rows), stages, with_nms, device=device)
        return result._replace(rows=rows[result.rows])

    def _postproc_images(
        self,
        cls_maps: Sequence[Tensor],
        pred_maps: Sequence[Tensor],
        factor_maps: Sequence[Tensor] | None,
        metas: Sequence[Any],
    ) -> Iterator[tuple]:
        """Each image's three lists of maps, the priors and its meta, for a user's override."""
        sizes = [level.shape[-2:] for level in cls_maps]
        priors = self.prior_generator.grid_priors(sizes, device=cls_maps[0].device)
        for image, meta in enumerate(metas):
            maps = (
                [None] * len(sizes) if levels is None else [m[image].detach() for m in levels]
                for levels in (cls_maps, pred_maps, factor_maps)
            )
            yield (*maps, priors, meta)

    def _postproc_stock(self) -> Any:
        """The stock head's methods, which stand behind all of the plugin's."""
        return super()

    def _postproc_overridden(self, hook: str) -> bool:
        """Whether anything but the plugin's own method would run, be it a subclass's or a patch."""
        return getattr(getattr(self, hook), '__func__', None) not in _own_methods

    def _postproc_defers(self, cfg: Any) -> bool:
        """Whether mmdet's code must run, because the model is being traced or exported."""
        owner, original = self._postproc_stock_entry
        rewritten = vars(owner)[self._postproc_entry] is not original  # as mmdeploy does
        if not (rewritten or export.is_tracing()):
            return False
        export.require_stock(self.postproc_options(cfg), hard_nms_only=rewritten)
        return True


_own_methods: set[Any] = set()


def hook(method: Any) -> Any:
    """Mark one of the plugin's methods that mmdet calls."""
    method = export.not_compiled(method)
    _own_methods.add(method)
    return method
