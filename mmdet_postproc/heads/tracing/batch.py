"""From a head's outputs to the detections of a batch, whatever its size."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor

from ...core import pipeline
from ...core.config.traits import UNLIMITED
from ...core.instances import Instances
from ...core.select import Outputs
from ...core.tensor_ops.control import repeat, untraced
from ...core.tensor_ops.rows import at_most, best_in_order, count, take
from ...stack import MMDET2
from ..calls import Call
from ..dense.families import RPN
from ..family import Picks
from ..head_options import HeadOptions
from .decode import recorded_decoding
from .priors import picked, priors_of
from .select import Level, Selector, levels_of

#: Up to this ``max_per_img``, every image has that many rows. Past it, as many as the fullest.
MOST_PADDING = 10_000


class Frames(NamedTuple):
    """Each is float32, with a row for each image or one for them all."""

    img_shape: Tensor  # height and width
    scale_factor: Tensor | None  # width and height; None leaves the boxes in the input's pixels
    #: Width and height at which corrected boxes stop, in their own pixels. None takes img_shape's.
    image_size: Tensor | None = None


class Padded(NamedTuple):
    """The rows after an image's last detection have the score 0 and the label -1."""

    dets: Tensor  # (batch, N, 5)
    labels: Tensor  # (batch, N)


def _joined(levels: Sequence[Sequence[Any]]) -> list[Any]:
    return [None if parts[0] is None else torch.cat(parts) for parts in zip(*levels)]


def _row_of(image: Tensor, rows: Tensor | None) -> Any:
    return None if rows is None else rows[image % count(rows)]


def detect(processor: HeadOptions, call: Call, outputs: Outputs, frames: Frames) -> Padded:
    """The sizes of the images are those in ``frames``, and not those in ``call.metas``."""
    family = processor.family
    with untraced():
        outputs = outputs._replace(cls_channels=int(outputs.cls_channels))
        outputs.check(1)
        class_filter = processor.options(
            call.cfg, **family.seen_traits(outputs)
        ).stages.class_filter
    if class_filter is not None:
        outputs = class_filter.filter_outputs(outputs)
    levels = levels_of(outputs)
    priors, strides = priors_of(family, call, outputs)
    with untraced():
        examples = []
        for index, (level, own) in enumerate(zip(levels, priors)):
            rows = torch.tensor([(level.best.shape[1] - 1) * step // 8 for step in range(9)])
            examples.append(picked(level, index, own, torch.tensor(0), rows, 0 * rows))
        columns, shape = _joined(examples), [*frames.img_shape[0], *call.metas[0]['img_shape'][2:]]
        recorded = recorded_decoding(processor.head, Picks._make((*columns, strides, shape)))
        decodes_factor = len(recorded(*columns, frames.img_shape[0])) == 2
        spares = [torch.zeros_like(column[:1]) for column in columns]
        has_factor = decodes_factor or outputs.factor is not None
        options = processor.options(call.cfg, has_factor=has_factor, **family.seen_traits(outputs))
    selector = Selector(
        options, outputs.activation, decodes_factor and processor.has_own_decoding()
    )
    by_level = isinstance(family, RPN)
    classes = len(levels) if by_level else levels[0].cls.channels
    if class_filter is not None:
        classes = class_filter.num_classes

    def one_image(levels: list[Level], priors: list[Any], frames: Frames, image: Tensor) -> Any:
        size, scale, extent = (_row_of(image, rows) for rows in frames)

        def decode(picks: Sequence[Tensor]) -> list[Tensor]:
            return [part[:-1] for part in recorded(*_joined((picks, spares)), size)]

        def of_level(index: int) -> tuple:
            pick = functools.partial(picked, levels[index], index, priors[index], image)
            factors = (lambda rows: decode(pick(rows, 0 * rows))[1]) if decodes_factor else None
            chosen = selector.of_level(levels[index], image, factors)
            return (*chosen[1:], *pick(chosen.priors, chosen.labels))

        columns = _joined(list(map(of_level, range(len(levels)))))
        if options.selection.topk_scope == 'image' and options.selection.nms_pre != UNLIMITED:
            columns = take(best_in_order(columns[3], options.selection.nms_pre), *columns)
        labels, scores, factors, _, *picks = columns
        boxes, *decoded = decode(picks)
        if scale is not None:  # rounded as the installed mmdet does
            boxes = boxes / scale.repeat(2) if MMDET2 else boxes * (1 / scale).repeat(2)
        factors, labels = decoded[0] if decoded else factors, picks[2] if by_level else labels
        if class_filter is not None:
            labels = torch.tensor(class_filter.channel_labels).index_select(0, labels)
        if extent is None:
            extent = torch.stack((size[1], size[0])) / (1 if scale is None else scale)
        found = Instances(boxes, scores, labels, factors)
        return pipeline.run_tensors(found, options.stages, classes, extent)

    return _each_image(one_image, (levels, priors, frames), options.stages.limits.max_per_img)


def _each_image(one_image: Any, given: tuple, max_per_img: int) -> Padded:
    images = count(given[0][0].best)

    def step(given: Any, image: Tensor, table: Tensor) -> tuple:
        """``table`` is (images so far, N, 6), with each label raised by one in the last column."""
        kept = one_image(*given, image)
        rows = torch.cat((kept.boxes, kept.scores[:, None], kept.labels[:, None].float() + 1), 1)
        if max_per_img > MOST_PADDING:
            table = torch.cat((table, table.new_zeros(count(table), count(rows), 6)), 1)
            width = torch._shape_as_tensor(table)[1] - count(rows)
            table = table[:, : torch.where(width < count(rows), count(rows), width)]
        rows = torch.cat((rows, torch.zeros_like(table[0])))[: count(table[0])]
        table = torch.where((torch.arange(count(table)) == image)[:, None, None], rows, table)
        return image + 1 < count(table), image + 1, table

    # An output that is always 1 wide at first would be taken for a constant shape.
    width = max(max_per_img, 1) if max_per_img <= MOST_PADDING else at_most(images, 1)
    table = repeat(step, (torch.tensor(0), torch.zeros(images, width, 6)), given)[1]
    return Padded(table[:, :, :5], table[:, :, 5].long() - 1)
