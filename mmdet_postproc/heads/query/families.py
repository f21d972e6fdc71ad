"""Every query head of mmdet's, by family. ``Family`` says what can be declared."""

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
from ..family import Family, Picks
from ..hooks import BATCH, IMAGE, METAS
from ..rows import ABSENT, TOP_K_ONLY, Indices, as_field

_ONE_META = ('img_shape', 'scale_factor') if MMDET2 else ('img_meta',)
_LATER = ('rescale', *(name for name in SETTINGS if name != 'rescale'))  # stock has no cfg here
#: Stands in for the number of a prompt's classes where no option tells it.
_ANY_PROMPT = 4096


def _signatures(batch: str, rescales: bool, *more: str) -> dict[str, Parameters]:
    """``rescales`` is the default of ``rescale`` for a batch, which differs from head to head."""
    image = ('cls_score', 'bbox_pred', *(name[len('batch_') :] for name in more))
    return {
        BATCH: Parameters((*batch.split(), METAS, *more, *_LATER), rescales and not MMDET2),
        IMAGE: Parameters((*image, *_ONE_META, *_LATER), not MMDET2),
    }


def _last_layer(layers: Any) -> Tensor:
    """(batch, queries, channels), from all the decoder's layers or from one image's."""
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
    traits = dict(TOP_K_ONLY, has_tta_cfg=False, meaningless=('levels',))

    def live_traits(self) -> dict[str, Any]:
        # Under a softmax the stock head takes each query's best class.
        return dict(super().live_traits(), multi_label=self.stock_activation() == 'sigmoid')

    def seen_traits(self, outputs: Outputs) -> dict[str, Any]:
        queries = outputs.cls.levels[0].shape[2]
        return dict(cfg_defaults=(*TOP_K_ONLY['cfg_defaults'], ('max_per_img', queries)))

    def stock_activation(self) -> Any:
        loss = getattr(self.head, 'loss_cls', None)
        return 'sigmoid' if getattr(loss, 'use_sigmoid', True) else 'softmax'

    def outputs(self, *outputs: Any) -> Outputs:
        cls, boxes = map(_last_layer, outputs[:2])
        return Outputs(as_field(cls), as_field(boxes), None, cls.shape[2], self.activation())

    def priors(self, call: Call, outputs: Outputs) -> Sequence[Any]:
        return [Indices()] * len(call.metas)

    def decode(self, picks: Picks) -> Any:
        return decode_normalized(picks.preds, picks.img_shape)

    def decode_arrays(self, selected: Selected, priors: Any, img_shape: Any) -> Any:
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
        """Only the distinct queries count. The hook for one image gets no others."""
        usual = super().outputs(*outputs)
        if isinstance(outputs[0], Tensor) and outputs[0].dim() == 3:
            return usual
        state = self.head.cache_dict
        is_distinct = state['distinct_query_mask'][-1][:: state['num_heads'], 0, :, None]
        scores = usual.scores_of(_last_layer(outputs[0])).masked_fill(~is_distinct, ABSENT)
        return Outputs(as_field(scores), usual.preds, None, scores.shape[2], 'none')


class GroundingDINO(Deformable):
    heads = ['grounding_dino_head.GroundingDINOHead']
    takes_classes_from_prompt = True
    replaces = [BATCH, IMAGE]
    parameters = _signatures(
        'all_layers_cls_scores all_layers_bbox_preds', False, 'batch_token_positive_maps'
    )

    def live_traits(self) -> dict[str, Any]:
        cfg = getattr(self.head, 'test_cfg', None) or {}
        if cfg.get('chunked_size', -1) > 0 and (cfg.get('postproc') or cfg.get('nms')):
            raise OptionError(
                'test_cfg.chunked_size has the head predict a few classes at a time, each from '
                'label 0, so it goes with neither postproc nor nms'
            )
        return dict(num_classes=self._classes_in_options() or _ANY_PROMPT)

    def _classes_in_options(self) -> int | None:
        cfg = getattr(self.head, 'test_cfg', None) or {}
        own = {**(cfg.get('nms') or {}), **(cfg.get('postproc') or {})}
        lists: list[Any] = [own.get('class_names'), *class_lists(own).values()]
        return next(map(len, filter(is_sequence, lists)), None)

    def stock_activation(self) -> Any:
        return 'sigmoid'

    def outputs(self, *outputs: Any) -> Outputs:
        """A class scores the mean of its words in the prompt. Without classes, the best word's."""
        usual, prompts = super().outputs(*outputs), outputs[2]
        words = usual.scores_of(_last_layer(outputs[0]))
        prompts = prompts if isinstance(prompts, (list, tuple)) else [prompts] * len(words)
        counts = [1 if prompt is None else len(prompt) for prompt in prompts]
        if self._classes_in_options() not in (None, max(counts)):
            raise InputError(
                f'the options in test_cfg are for {self._classes_in_options()} classes, but the '
                f'prompt has {max(counts)}'
            )
        if all(prompt is None for prompt in prompts):
            return Outputs(as_field(words.amax(2, keepdim=True)), usual.preds, None, 1, 'none')
        frozen = tuple(map(_frozen, prompts))
        shares, offsets = _shares_on(words.device, frozen, words.shape[2], max(counts))
        with torch.autocast('cuda' if words.is_cuda else 'cpu', enabled=False):
            scores = torch.baddbmm(offsets, words, shares)
        for image, prompt in enumerate(prompts):
            if prompt is None:
                scores[image, :, 0] = words[image].amax(1)
        return Outputs(as_field(scores), usual.preds, None, max(counts), 'none')


def _frozen(prompt: Mapping[int, Sequence[int]] | None) -> tuple:
    return tuple((label, tuple(words)) for label, words in (prompt or {}).items())


@functools.lru_cache(maxsize=4)
def _shares_on(device: Any, prompts: tuple, words: int, classes: int) -> Sequence[Tensor]:
    """A batch's shares and offsets stay on the device while the prompts stay the same."""
    shares = np.stack([_shares(prompt, words, classes) for prompt in prompts])
    return upload(shares, device).split((words, 1), 1)


@functools.lru_cache(maxsize=16)
def _shares(prompt: tuple, words: int, classes: int) -> np.ndarray:
    """(words + 1, classes): each word's share in each class, and last what to add to its score."""
    shares = np.zeros((words + 1, classes), np.float32)
    shares[words] = ABSENT
    for label, own in prompt:  # labels count from 1
        np.add.at(shares[:, label - 1], list(own), 1 / max(len(own), 1))
        shares[words, label - 1] = 0 if own else ABSENT
    return shares
