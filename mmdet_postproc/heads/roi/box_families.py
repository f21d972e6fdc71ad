"""The families of mmdet's box heads. See ``Family`` for the attributes."""

# ruff: noqa: RUF012  (the base class declares these as class variables)

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor

from ...core.select import CPU, Outputs, Selected
from ...stack import MMDET2
from ..calls import Call, Parameters
from ..coders import decode_boxes, decode_buckets
from ..family import Activation, Family, Picks, Priors
from ..hooks import BATCH, IMAGE, METAS
from ..rows import ABSENT, TOP_K_ONLY, Indices, as_field

_IMAGE_OUTPUTS = ('cls_score', 'bbox_pred')


class _RoIPriors(NamedTuple):
    """RoIs as priors, stored in the first four channels of the box predictions."""

    strides: np.ndarray = Indices().strides

    def at(self, selected: Selected) -> Tensor:
        return torch.from_numpy(selected.preds[:, :4])


def _concatenate(images: Sequence[Tensor]) -> Tensor:
    """``torch.cat``, without a copy if the inputs are the splits of one tensor."""
    whole, rows = images[0]._base, sum(map(len, images))
    if whole is not None and whole.shape == (rows, *images[0].shape[1:]):
        pieces = whole.split([*map(len, images)])
        if all(
            image._base is whole and _layout(image) == _layout(piece)
            for image, piece in zip(images, pieces)
        ):
            return whole
    return torch.cat(list(images))


def _layout(view: Tensor) -> tuple:
    return view.storage_offset(), view.shape, view.stride()


def _padded(images: Sequence[Tensor], fill: float = 0.0) -> Tensor:
    """Pad to (batch, max rows, channels), in a constant number of operations."""
    if len(images) == 1:
        return images[0][None]
    min_rows, max_rows, channels = min(map(len, images)), max(map(len, images)), images[0].shape[1]
    if min_rows == max_rows:
        return _concatenate(images).view(len(images), max_rows, channels)
    padding = images[0].new_full((max_rows - min_rows, channels), fill)
    parts = [part for image in images for part in (image, padding[: max_rows - len(image)])]
    return torch.cat(parts).view(len(images), max_rows, channels)


class Boxes(Family):
    package = 'mmdet.models.roi_heads.bbox_heads'
    mixin = 'PostProcRoIMixin'
    bases = [
        'bbox_head.BBoxHead',
        'convfc_bbox_head.ConvFCBBoxHead',
        'convfc_bbox_head.Shared2FCBBoxHead',
        'convfc_bbox_head.Shared4Conv1FCBBoxHead',
        'double_bbox_head.DoubleConvFCBBoxHead',
        'scnet_bbox_head.SCNetBBoxHead',
    ]
    refused = {
        'multi_instance_bbox_head.MultiInstanceBBoxHead': 'it suppresses sets of boxes',
    }
    replaces = [BATCH, IMAGE]
    if MMDET2:  # where a box head only ever gets one image
        image_hook = BATCH
        parameters = {
            BATCH: Parameters(
                ('rois', *_IMAGE_OUTPUTS, 'img_shape', 'scale_factor', 'rescale', 'cfg')
            )
        }
    else:
        parameters = {
            BATCH: Parameters(
                ('rois', 'cls_scores', 'bbox_preds', METAS, 'rcnn_test_cfg', 'rescale')
            ),
            IMAGE: Parameters(('roi', *_IMAGE_OUTPUTS, 'img_meta', 'rescale', 'rcnn_test_cfg')),
        }
    unread_keys = ['nms_pre', 'min_bbox_size']
    traits = dict(
        has_factor=False, unlimited_at_zero=('max_per_img',), unsupported_keys=('levels',)
    )

    def uses_stock_method(self, call: Call) -> bool:
        """Without a config the caller wants every RoI's boxes and scores, as SoftTeacher does."""
        return call.cfg is None

    def as_batch(self, outputs: list[Any]) -> list[Any]:
        return [[output] for output in outputs]

    def batches(self, call: Call) -> Sequence[Call]:
        """On the CPU, padding the images to one size would cost more than all the rest."""
        if len(call.metas) == 1 or call.outputs[0][0].device != CPU:
            return [call]
        images = zip(call.metas, *call.outputs)
        return [
            call._replace(metas=[meta], outputs=self.as_batch(image)) for meta, *image in images
        ]

    def stock_activation(self) -> Activation:
        if getattr(self.head, 'custom_cls_channels', False):
            return self.head.loss_cls.get_activation
        return 'softmax'

    def outputs(self, *outputs: Any) -> Outputs:
        """Each of mmdet's outputs has an entry for each image, with a row for each RoI."""
        rois, logits, preds = outputs
        boxes, by_label = _padded(rois)[:, :, 1:], None
        if preds[0] is not None:
            parts = zip(*preds) if isinstance(preds[0], (list, tuple)) else [preds]
            deltas = [_padded(part) for part in parts]
            if self.regresses_each_class():
                classes = self.head.num_classes
                by_label = deltas[0].view(
                    *deltas[0].shape[:2], classes, deltas[0].shape[2] // classes
                )
            else:
                boxes = torch.cat([part.float() for part in (boxes, *deltas)], 2)
        scores = self._scores(logits)
        cls = as_field(scores, slice(self.head.num_classes))
        return Outputs(cls, as_field(boxes), None, scores.shape[2], 'none', by_label=by_label)

    def regresses_each_class(self) -> bool:
        return not self.head.reg_class_agnostic

    def _scores(self, logits: Sequence[Tensor]) -> Tensor:
        """Activate the logits. The background column stays, as removing it would need a copy."""
        rows = (logits[0] if len(logits) == 1 else _concatenate(logits)).detach().float()
        activation = self.activation()
        if callable(activation):
            rows = activation(rows)
        elif activation == 'softmax':
            rows = rows.softmax(1)
        elif activation == 'sigmoid':
            rows = rows.sigmoid()
        return rows[None] if len(logits) == 1 else _padded(rows.split([*map(len, logits)]), ABSENT)

    def priors(self, call: Call, outputs: Outputs) -> Sequence[Priors]:
        return [_RoIPriors()] * len(call.metas)

    def picks(self, selected: Selected, priors: Priors, img_shape: Sequence[int]) -> Picks:
        picks = super().picks(selected, priors, img_shape)
        return picks._replace(preds=picks.preds[:, 4:])

    def decode(self, picks: Picks) -> Tensor:
        if picks.preds.shape[1] == 0:  # a head without regression, as Grid R-CNN's
            return picks.priors
        boxes = decode_boxes(self.head.bbox_coder, picks.priors, picks.preds, picks.img_shape)
        return getattr(boxes, 'tensor', boxes)


class SABLBoxes(Boxes):
    bases = ['sabl_head.SABLHead']
    replaces = [BATCH, IMAGE]
    decodes_factor = True
    traits = dict(Boxes.traits, has_factor=True)

    def stock_activation(self) -> Activation:
        return 'softmax'

    def regresses_each_class(self) -> bool:
        return False

    def decode(self, picks: Picks) -> tuple[Tensor, Tensor]:
        return decode_buckets(self.head.bbox_coder, picks.priors, picks.preds, picks.img_shape)


class SparseBoxes(Boxes):
    """Sparse R-CNN, whose RoIs are the final boxes. Stock takes the top k, as DETR does."""

    bases = ['dii_head.DIIHead']
    takes_precedence = True
    unread_keys = ['score_thr', 'nms_pre', 'min_bbox_size', 'nms']
    traits = dict(TOP_K_ONLY, unsupported_keys=('levels',))
    carries_fields = True

    def stock_activation(self) -> Activation:
        return 'sigmoid' if self.head.loss_cls.use_sigmoid else 'softmax'

    def carried_fields(
        self, call: Call, outputs: Outputs, image: int, selected: Selected
    ) -> Mapping[str, np.ndarray]:
        """QueryInst picks its masks by the pair of query and class."""
        if not self.head.roi_head.with_mask:
            return {}
        return dict(topk_inds=selected.prior_inds * self.head.num_classes + selected.labels)
