"""Generated head outputs: clusters of confident priors round objects, on a noisy background."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class Scene(NamedTuple):
    objects: int
    score_thr: float | None  # None: the config's


SCENES = {'sparse': Scene(7, None), 'crowded': Scene(60, None), 'low-threshold': Scene(7, 0.001)}


class _Level(NamedTuple):
    """Each is (H, W, anchors, ...)."""

    logits: Tensor
    factor: Tensor
    boxes: Tensor  # what each prior should decode to
    priors: Tensor  # anchors, or points repeated as boxes without area
    stride: float


def head_outputs(
    head: Any, size: tuple[int, int], objects: int, seed: int, batch: int = 1
) -> tuple[Any, ...]:
    """What ``head.forward`` might return for a batch of images of this (height, width)."""
    generator = torch.Generator().manual_seed(seed)
    images = [_image(head, size, objects, generator) for _ in range(batch)]
    names = [base.__name__ for base in type(head).__mro__]
    fields = [[_encode(head, names, level, generator) for level in image] for image in images]
    # (image, level, output) of (H, W, anchors, channels) -> (output, level) of (N, C, H, W)
    outputs: list[Any] = [
        [torch.stack(maps).flatten(3).permute(0, 3, 1, 2).contiguous() for maps in zip(*per_image)]
        for per_image in zip(*(zip(*image) for image in fields))
    ]
    if 'SABLRetinaHead' in names:
        return outputs[0], list(zip(outputs[1], outputs[2]))
    if 'RTMDetInsHead' in names:
        shape = (batch, head.num_prototypes, *outputs[0][0].shape[2:])
        outputs.append(torch.randn(shape, generator=generator))
    return tuple(outputs)


def _image(head: Any, size: tuple[int, int], objects: int, generator: Any) -> list[_Level]:
    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    extent = torch.tensor(size[::-1]).float()
    centres = (0.05 + 0.9 * uniform(objects, 2)) * extent
    sides = min(size) * 0.04 * 10 ** uniform(objects, 1) * (0.6 + 0.8 * uniform(objects, 2))
    labels = torch.randint(head.num_classes, (objects, 2), generator=generator).tolist()
    peaks = (-0.5 + 3 * uniform(objects)).tolist()

    maker = getattr(head, 'square_anchor_generator', None) or head.prior_generator
    strides = [stride[0] for stride in maker.strides]
    shapes = [(math.ceil(size[0] / s), math.ceil(size[1] / s)) for s in strides]
    levels = []
    for stride, shape, priors in zip(strides, shapes, maker.grid_priors(shapes, device='cpu')):
        priors = priors.repeat(1, 4 // priors.shape[1]).view(*shape, -1, 4)
        grid, points = priors.shape[:3], (priors[..., :2] + priors[..., 2:]) / 2
        reach = stride * (1 + 3 * uniform(*grid, 4))
        boxes = torch.cat((points - reach[..., :2], points + reach[..., 2:]), 3)
        logits, factor = normal(*grid, head.num_classes).mul_(0.8).sub_(7), normal(*grid) - 1
        for centre, side, (label, rival), peak in zip(centres, sides, labels, peaks):
            misfit = abs(math.log2(side.prod().sqrt() / (8 * stride))) if len(strides) > 1 else 0
            distance = ((points - centre) / (side / 2)).square().sum(3)
            inside = (distance < 1).nonzero(as_tuple=True)
            if misfit > 1.5 or not len(inside[0]):
                continue
            count = len(inside[0])
            strength = peak - 7 * distance[inside] - 2 * misfit + 0.5 * normal(count)
            strength -= 4 * uniform(count) * (grid[2] > 1)  # few of a cell's anchors fit
            logits[..., rival][inside], logits[..., label][inside] = strength - 2.5, strength
            factor[inside] = 2 - 3 * distance[inside] + 0.5 * normal(count)
            truth = torch.cat((centre - side / 2, centre + side / 2))
            boxes[inside] = truth + 0.05 * side.repeat(2) * normal(count, 4)
        levels.append(_Level(logits, factor[..., None], boxes, priors, stride))
    return levels


def _encode(head: Any, names: list[str], level: _Level, generator: Any) -> list[Tensor]:
    """The outputs of one level in the head's own coding."""
    logits, factor, boxes, priors, stride = level
    grid, points = boxes.shape[:3], (priors[..., :2] + priors[..., 2:]) / 2
    sides = torch.cat((points - boxes[..., :2], boxes[..., 2:] - points), 3).clamp(min=0.5)
    middle, extent = (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]

    def noise(channels: int) -> Tensor:
        return torch.randn((*grid, channels), generator=generator)

    def encoded(*arguments: Any) -> Any:
        return head.bbox_coder.encode(priors.view(-1, 4), boxes.view(-1, 4), *arguments)

    if 'YOLOV3Head' in names:
        preds = encoded(stride).view(*grid, 4)
        preds[..., :2] = preds[..., :2].clamp(0.02, 0.98).logit()
        return [torch.cat((preds, factor + logits.amax(3, keepdim=True), logits + 3), 3)]
    if 'YOLOXHead' in names:
        preds = torch.cat(((middle - points) / stride, (extent / stride).log()), 3)
        return [logits + 3, preds, factor + logits.amax(3, keepdim=True)]
    if 'SABLRetinaHead' in names:
        offsets, _, buckets, _ = (part.view(*grid, -1) for part in encoded())
        return [logits, 5 * buckets + noise(buckets.shape[3]), offsets]
    if 'TOODHead' in names:
        return [logits.sigmoid(), boxes / stride]
    if 'GFLHead' in names:
        bins = torch.arange(head.reg_max + 1) - (sides / stride)[..., None]
        return [logits, -bins.abs().flatten(3) * 2]
    if 'FoveaHead' in names:
        edge = head.base_edge_list[list(head.strides).index(stride)]
        return [logits, (sides / edge).log()]
    if 'RepPointsHead' in names:
        return [logits, (boxes - points.repeat(1, 1, 1, 2)) / stride]

    preds = sides if priors[..., 0].equal(priors[..., 2]) else encoded().view(*grid, 4)
    if 'SSDHead' in names:
        return [torch.cat((logits, torch.zeros(*grid, 1)), 3), preds]
    if 'RTMDetInsHead' in names:
        return [logits, preds, _outlines(head, level) + 0.03 * noise(head.num_gen_params)]
    if 'CondInstBboxHead' in names:
        return [logits, preds, factor, noise(head.num_params)]
    has_factor = {'FCOSHead', 'ATSSHead', 'DDODHead'} & {*names}
    if has_factor and not {'VFNetHead', 'RTMDetHead'} & {*names}:
        return [logits, preds, factor]
    return [logits, preds]


def _outlines(head: Any, level: _Level) -> Tensor:
    """For each prior, the parameters of a mask network that draws an octagon in the prior's box."""
    boxes, width = level.boxes, head.dyconv_channels
    angles = torch.arange(width) * 2 * math.pi / width
    middle, reach = (boxes[..., :2] + boxes[..., 2:]) / 2, (boxes[..., 2:] - boxes[..., :2]) / 2
    # Each channel says how far out a pixel lies in one direction, as a share of the box.
    outward = torch.stack((angles.cos(), angles.sin()), 1) / reach[..., None, :]
    first = torch.constant_pad_nd(-8 * level.stride * outward, (0, head.num_prototypes))
    offsets = (outward * (level.priors[..., :2] - middle)[..., None, :]).sum(4)
    passed_on = [torch.eye(width).flatten()] * (head.num_dyconvs - 2)
    weights = torch.cat((*passed_on, torch.full((width,), -6 * math.pi / width)))
    biases = torch.cat((torch.zeros(width * len(passed_on)), torch.tensor([6.0])))
    grid = boxes.shape[:3]
    return torch.cat(
        (first.flatten(3), weights.expand(*grid, -1), offsets, biases.expand(*grid, -1)), 3
    )


def clustered_boxes(count: int, seed: int, classes: int = 1) -> tuple[np.ndarray, ...]:
    """Boxes, scores and labels: about 12 boxes an object, at the same density for any count."""
    rng = np.random.default_rng(seed)
    objects = max(count // 12, 1)
    centres = rng.uniform(100, 100 + 120 * math.sqrt(objects), (objects, 2))
    sides, owner = rng.uniform(20, 100, (objects, 2)), rng.integers(objects, size=count)
    truth = np.concatenate((centres - sides / 2, centres + sides / 2), 1)
    boxes = truth[owner] + rng.normal(0, 0.07, (count, 4)) * np.tile(sides[owner], 2)
    scores = 0.05 + 0.95 * (rng.permutation(count) + rng.uniform(0, 0.5, count)) / max(count, 1)
    labels = rng.integers(classes, size=objects)[owner]
    return boxes.astype(np.float32), scores.astype(np.float32), labels
