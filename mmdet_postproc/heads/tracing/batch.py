"""From a head's outputs to the detections of a batch, whatever its size."""

from __future__ import annotations

import functools
from typing import Any, Callable, NamedTuple, Sequence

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
from .decode import trace_decoding
from .priors import gather_picks, priors_of
from .select import Level, Selector, levels_of

#: Up to this ``max_per_img``, every image has that many rows. Above it, the longest result's.
MAX_PADDED_ROWS = 10_000


class Frames(NamedTuple):
    """``Geometry`` as float32 tensors, with a row for each image or one row for all."""

    img_shape: Tensor  # height and width
    scale_factor: Tensor | None  # width and height; None leaves the boxes in the input's pixels
    #: The width and height to which corrected boxes are clipped. None derives it from img_shape.
    image_size: Tensor | None = None


class Padded(NamedTuple):
    """The rows after an image's last detection have the score 0 and the label -1."""

    dets: Tensor  # (batch, N, 5)
    labels: Tensor  # (batch, N)


def _concatenate(levels: Sequence[Sequence[Any]]) -> list[Any]:
    """Join the levels' columns. A column is a tensor, or None in all levels."""
    return [None if parts[0] is None else torch.cat(parts) for parts in zip(*levels)]


def _row_of(image: Tensor, rows: Tensor) -> Tensor:
    return rows[image % count(rows)]


def detect(processor: HeadOptions, call: Call, outputs: Outputs, frames: Frames) -> Padded:
    """Select, decode and run the stages, in operations that a trace can record for any input.

    Args:
        processor: The head's options and family.
        call: The hook's arguments. The image sizes in its metas are not used.
        outputs: The head's outputs for the batch.
        frames: The size and scale of each image.
    """
    family = processor.family
    with untraced():
        outputs = outputs._replace(cls_channels=int(outputs.cls_channels))
        outputs.check(1)
        traits = family.output_traits(outputs)
        class_filter = processor.options(call.cfg, **traits).stages.class_filter
    if class_filter is not None:
        outputs = class_filter.filter_outputs(outputs)
    levels = levels_of(outputs)
    priors, strides = priors_of(family, call, outputs)
    with untraced():
        examples = _example_picks(levels, priors)
        shape = [*frames.img_shape[0], *call.metas[0]['img_shape'][2:]]
        decoder = trace_decoding(processor.head, Picks._make((*examples, strides, shape)))
        decodes_factor = len(decoder(*examples, frames.img_shape[0])) == 2
        padding_row = [torch.zeros_like(column[:1]) for column in examples]
        has_factor = decodes_factor or outputs.factor is not None
        options = processor.options(call.cfg, has_factor=has_factor, **traits)
    has_custom_factors = decodes_factor and processor.has_custom_decoding()
    selector = Selector(options, outputs.activation, has_custom_factors)
    by_level = isinstance(family, RPN)
    classes = len(levels) if by_level else levels[0].cls.channels
    if class_filter is not None:
        classes = class_filter.num_classes

    def one_image(
        levels: list[Level], priors: list[Any], frames: Frames, image: Tensor
    ) -> Instances:
        size = _row_of(image, frames.img_shape)

        def decode(picks: Sequence[Tensor]) -> list[Tensor]:
            return [part[:-1] for part in decoder(*_concatenate((picks, padding_row)), size)]

        def select_level(index: int) -> tuple:
            pick = functools.partial(gather_picks, levels[index], index, priors[index], image)
            factors = (lambda rows: decode(pick(rows, 0 * rows))[1]) if decodes_factor else None
            chosen = selector.of_level(levels[index], image, factors)
            return (*chosen[1:], *pick(chosen.priors, chosen.labels))

        columns = _concatenate(list(map(select_level, range(len(levels)))))
        if options.selection.topk_scope == 'image' and options.selection.nms_pre != UNLIMITED:
            columns = take(best_in_order(columns[3], options.selection.nms_pre), *columns)
        labels, scores, factors, _, *picks = columns
        boxes, *decoded_factors = decode(picks)
        if decoded_factors:
            factors = decoded_factors[0]
        if by_level:
            labels = picks[2]
        if class_filter is not None:
            labels = torch.tensor(class_filter.channel_labels).index_select(0, labels)
        image_size = torch.stack((size[1], size[0]))
        if frames.scale_factor is not None:  # rounded as the installed mmdet does
            scale = _row_of(image, frames.scale_factor)
            boxes = boxes / scale.repeat(2) if MMDET2 else boxes * (1 / scale).repeat(2)
            image_size = image_size / scale
        if frames.image_size is not None:
            image_size = _row_of(image, frames.image_size)
        candidates = Instances(boxes, scores, labels, factors)
        return pipeline.run_tensors(candidates, options.stages, classes, image_size)

    return _each_image(one_image, (levels, priors, frames), options.stages.limits.max_per_img)


def _example_picks(levels: Sequence[Level], priors: Sequence[Any]) -> list[Tensor]:
    """The columns of ``Picks`` for nine evenly spaced priors of each level of the first image."""
    examples = []
    for index, (level, level_priors) in enumerate(zip(levels, priors)):
        rows = torch.tensor([(level.best.shape[1] - 1) * step // 8 for step in range(9)])
        examples.append(gather_picks(level, index, level_priors, torch.tensor(0), rows, 0 * rows))
    return _concatenate(examples)


def _each_image(one_image: Callable[..., Instances], inputs: tuple, max_per_img: int) -> Padded:
    """Call ``one_image(*inputs, image)`` in a loop of the graph, and pad the results."""
    images = count(inputs[0][0].best)

    def step(inputs: tuple, image: Tensor, table: Tensor) -> tuple:
        """``table`` is (batch, N, 6), with the label plus one in the last column."""
        kept = one_image(*inputs, image)
        rows = torch.cat((kept.boxes, kept.scores[:, None], kept.labels[:, None].float() + 1), 1)
        if max_per_img > MAX_PADDED_ROWS:
            table = torch.cat((table, table.new_zeros(count(table), count(rows), 6)), 1)
            width = torch._shape_as_tensor(table)[1] - count(rows)
            table = table[:, : torch.where(width < count(rows), count(rows), width)]
        rows = torch.cat((rows, torch.zeros_like(table[0])))[: count(table[0])]
        table = torch.where((torch.arange(count(table)) == image)[:, None, None], rows, table)
        return image + 1 < count(table), image + 1, table

    # A constant initial width would be recorded as the output's fixed shape.
    width = max(max_per_img, 1) if max_per_img <= MAX_PADDED_ROWS else at_most(images, 1)
    table = repeat(step, (torch.tensor(0), torch.zeros(images, width, 6)), inputs)[1]
    return Padded(table[:, :, :5], table[:, :, 5].long() - 1)
