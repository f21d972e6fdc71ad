"""The families of mmdet's query heads. See ``Family`` for the attributes."""

# ruff: noqa: RUF012  (the base class declares these as class variables)

from __future__ import annotations

import functools
from typing import Any, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ...core.config.values import is_sequence
from ...core.select import Outputs, Selected, upload
from ...core.stages.order import class_lists
from ...errors import InputError, OptionError
from ...stack import MMDET2
from ..calls import SETTINGS, Call, Parameters
from ..coders import decode_normalized, decode_normalized_array
from ..family import Activation, Family, Picks, Priors
from ..hooks import BATCH, IMAGE, METAS
from ..rows import ABSENT, TOP_K_ONLY, Indices, as_field

_IMAGE_META = ('img_shape', 'scale_factor') if MMDET2 else ('img_meta',)
_TRAILING = ('rescale', *(name for name in SETTINGS if name != 'rescale'))  # stock has no cfg here
#: Placeholder for a prompt's number of classes, when no option determines it.
_UNKNOWN_NUM_CLASSES = 4096


def _signatures(batch: str, rescales: bool, *extra: str) -> dict[str, Parameters]:
    """Build the hook signatures. ``rescales`` is the batch hook's default for ``rescale``."""
    image = ('cls_score', 'bbox_pred', *(name[len('batch_') :] for name in extra))
    return {
        BATCH: Parameters((*batch.split(), METAS, *extra, *_TRAILING), rescales and not MMDET2),
        IMAGE: Parameters((*image, *_IMAGE_META, *_TRAILING), not MMDET2),
    }


def _last_layer(layers: Tensor | Sequence) -> Tensor:
    """Return the last decoder layer's output as (batch, queries, channels)."""
    while not isinstance(layers, Tensor) or layers.dim() > 3:
        layers = layers[-1]
    return layers


class Query(Family):
    package = 'mmdet.models.dense_heads'
    mixin = 'PostProcQueryMixin'
    heads = [
        'detr_head.DETRHead',
        'conditional_detr_head.ConditionalDETRHead',
        'dab_detr_head.DABDETRHead',
    ]
    replaces = [BATCH, IMAGE]
    parameters = _signatures(
        'all_cls_scores_list all_bbox_preds_list'
        if MMDET2
        else 'layer_cls_scores layer_bbox_preds',
        rescales=True,
    )
    unread_keys = ['score_thr', 'nms_pre', 'min_bbox_size', 'nms']
    traits = dict(TOP_K_ONLY, has_tta_cfg=False, unsupported_keys=('levels',))

    def instance_traits(self) -> dict[str, Any]:
        # Under a softmax the stock head takes each query's best class.
        return dict(super().instance_traits(), multi_label=self.stock_activation() == 'sigmoid')

    def output_traits(self, outputs: Outputs) -> dict[str, Any]:
        queries = outputs.cls.levels[0].shape[2]
        return dict(cfg_defaults=(*TOP_K_ONLY['cfg_defaults'], ('max_per_img', queries)))

    def stock_activation(self) -> Activation:
        loss = getattr(self.head, 'loss_cls', None)
        return 'sigmoid' if getattr(loss, 'use_sigmoid', True) else 'softmax'

    def outputs(self, *outputs: Any) -> Outputs:
        cls, boxes = map(_last_layer, outputs[:2])
        return Outputs(as_field(cls), as_field(boxes), None, cls.shape[2], self.activation())

    def priors(self, call: Call, outputs: Outputs) -> Sequence[Priors]:
        return [Indices()] * len(call.metas)

    def decode(self, picks: Picks) -> Tensor:
        return decode_normalized(picks.preds, picks.img_shape)

    def decode_arrays(
        self, selected: Selected, priors: Priors, img_shape: Sequence[int]
    ) -> np.ndarray | None:
        if type(self).decode is not Query.decode or selected.preds.shape[1] != 4:
            return None
        return decode_normalized_array(selected.preds, img_shape)


class Deformable(Query):
    heads = ['deformable_detr_head.DeformableDETRHead', 'dino_head.DINOHead']
    replaces = [BATCH]
    parameters = _signatures(
        'all_cls_scores all_bbox_preds enc_cls_scores enc_bbox_preds'
        if MMDET2
        else 'all_layers_cls_scores all_layers_bbox_preds',
        rescales=False,
    )


class DDQ(Deformable):
    heads = ['ddq_detr_head.DDQDETRHead']
    replaces = [BATCH]
    parameters = Query.parameters

    def outputs(self, *outputs: Any) -> Outputs:
        """Mask out duplicate queries. The single-image hook receives only distinct ones."""
        base = super().outputs(*outputs)
        if isinstance(outputs[0], Tensor) and outputs[0].dim() == 3:
            return base
        state = self.head.cache_dict
        is_distinct = state['distinct_query_mask'][-1][:: state['num_heads'], 0, :, None]
        scores = base.scores_of(_last_layer(outputs[0])).masked_fill(~is_distinct, ABSENT)
        return Outputs(as_field(scores), base.preds, None, scores.shape[2], 'none')


class GroundingDINO(Deformable):
    heads = ['grounding_dino_head.GroundingDINOHead']
    takes_classes_from_prompt = True
    replaces = [BATCH, IMAGE]
    parameters = _signatures(
        'all_layers_cls_scores all_layers_bbox_preds', False, 'batch_token_positive_maps'
    )

    def instance_traits(self) -> dict[str, Any]:
        cfg = getattr(self.head, 'test_cfg', None) or {}
        if cfg.get('chunked_size', -1) > 0 and (cfg.get('postproc') or cfg.get('nms')):
            raise OptionError(
                'test_cfg.chunked_size cannot be combined with postproc or nms, because each chunk '
                'numbers its classes from 0. Remove chunked_size, or those options'
            )
        return dict(num_classes=self._classes_in_options() or _UNKNOWN_NUM_CLASSES)

    def _classes_in_options(self) -> int | None:
        cfg = getattr(self.head, 'test_cfg', None) or {}
        options = {**(cfg.get('nms') or {}), **(cfg.get('postproc') or {})}
        lists: list[Any] = [options.get('class_names'), *class_lists(options).values()]
        return next(map(len, filter(is_sequence, lists)), None)

    def stock_activation(self) -> Activation:
        return 'sigmoid'

    def outputs(self, *outputs: Any) -> Outputs:
        """Score each class as the mean of its tokens. Without classes, use the best token."""
        base, prompts = super().outputs(*outputs), outputs[2]
        tokens = base.scores_of(_last_layer(outputs[0]))
        prompts = prompts if isinstance(prompts, (list, tuple)) else [prompts] * len(tokens)
        counts = [1 if prompt is None else len(prompt) for prompt in prompts]
        if self._classes_in_options() not in (None, max(counts)):
            raise InputError(
                f'the options in test_cfg are for {self._classes_in_options()} classes, but the '
                f'prompt has {max(counts)}'
            )
        if all(prompt is None for prompt in prompts):
            return Outputs(as_field(tokens.amax(2, keepdim=True)), base.preds, None, 1, 'none')
        frozen = tuple(map(_hashable, prompts))
        weights, offsets = _token_weights_on(tokens.device, frozen, tokens.shape[2], max(counts))
        with torch.autocast('cuda' if tokens.is_cuda else 'cpu', enabled=False):
            scores = torch.baddbmm(offsets, tokens, weights)
        for image, prompt in enumerate(prompts):
            if prompt is None:
                scores[image, :, 0] = tokens[image].amax(1)
        return Outputs(as_field(scores), base.preds, None, max(counts), 'none')


def _hashable(prompt: Mapping[int, Sequence[int]] | None) -> tuple:
    return tuple((label, tuple(tokens)) for label, tokens in (prompt or {}).items())


@functools.lru_cache(maxsize=4)
def _token_weights_on(
    device: torch.device, prompts: tuple, tokens: int, classes: int
) -> Sequence[Tensor]:
    """Cache a batch's token weights and offsets on the device."""
    weights = np.stack([_token_weights(prompt, tokens, classes) for prompt in prompts])
    return upload(weights, device).split((tokens, 1), 1)


@functools.lru_cache(maxsize=16)
def _token_weights(prompt: tuple, tokens: int, classes: int) -> np.ndarray:
    """Return (tokens + 1, classes): each token's weight per class, then a row of offsets."""
    weights = np.zeros((tokens + 1, classes), np.float32)
    weights[tokens] = ABSENT
    for label, token_indices in prompt:  # labels count from 1
        np.add.at(weights[:, label - 1], list(token_indices), 1 / max(len(token_indices), 1))
        weights[tokens, label - 1] = 0 if token_indices else ABSENT
    return weights
