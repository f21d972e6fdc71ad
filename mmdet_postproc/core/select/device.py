"""The scan in torch operations, for maps that are not on the CPU.

The host waits twice for a whole batch: once to learn how many survive, once for their one copy.
Scores rise with the class value, so the best ``limit`` candidates of a level all lie in the
``limit`` priors with the best top class, and only those priors are activated in full.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ..candidates import MAX_CANDIDATES, log_non_finite_once
from ..fuse import power_product
from ..kernels.logit_thresholds import Rule
from .exact import passes
from .outputs import BLOCK, Outputs, sigmoid
from .selected import Selected, refuse_too_many

_LOSER = -(2**63)


def scan_on_device(outputs: Outputs, rule: Rule, inclusive: bool, images: int) -> list[Selected]:
    outputs.check(images)
    levels = [
        _shortlist(outputs, level, rule, inclusive, images)
        for level, values in enumerate(outputs.cls.levels)
        if values.numel()
    ]
    # Each is (batch, shortlisted priors of all levels, ...).
    keep, values, places, per_prior, has_nan = (torch.cat(parts, 1) for parts in zip(*levels))
    image, row, column = keep.nonzero().unbind(1)
    if len(image) > MAX_CANDIDATES * images:
        refuse_too_many()
    level, prior, first_label = places[image, row].unbind(1)
    whole = torch.stack((image, level, prior, first_label + column), 1).int()
    parts = [values[image, row, column, None], per_prior[image, row]]
    if outputs.by_label is not None:
        parts.append(outputs.by_label.detach()[image, prior, first_label + column].float())
    floats = torch.cat(parts, 1)
    table = torch.cat((whole, floats.view(torch.int32)), 1)
    packed = torch.cat((has_nan.any().int()[None], table.flatten())).cpu().numpy()

    if packed[0]:
        log_non_finite_once()
    rows = packed[1:].reshape(table.shape)
    by_image = np.split(rows, np.searchsorted(rows[:, 0], range(1, images)))
    return [_selected(part, rule, outputs.factor is not None) for part in by_image[:images]]


def _selected(rows: np.ndarray, rule: Rule, has_factor: bool) -> Selected:
    floats = rows.view(np.float32)
    values = np.zeros((2, len(rows) + -len(rows) % BLOCK), np.float32)
    values[:, : len(rows)] = floats[:, 4:6].T
    places, preds = rows[:, 1:4].astype(np.int64), floats[:, 6:].copy()
    return Selected.from_scan(places, values, preds, not rule.activated, has_factor)


def _shortlist(
    outputs: Outputs, level: int, rule: Rule, inclusive: bool, images: int
) -> tuple[Tensor, ...]:
    anchors = outputs.anchors(level)
    cls = outputs.cls.grid(level, anchors)[:images]
    _, cells, _, classes = cls.shape
    device, count = cls.device, cells * anchors
    best, label = _best_classes(cls)
    best = best.reshape(images, count).float()
    if outputs.factor is None:
        factor = torch.full_like(best, np.inf)
    else:
        factor = outputs.factor.grid(level, anchors)[:images].reshape(images, count).float()
    has_nan = cls.amax((1, 2, 3)).isnan()[:, None] | factor.isnan().any(1, keepdim=True)

    prior = torch.arange(count, device=device).expand(images, count)
    alive, ranked = _judge(best, factor, rule, inclusive)
    if rule.limit < count:
        prior = _keys(ranked, alive, prior, rule).topk(rule.limit, sorted=False).indices
        best, factor, alive = (values.gather(1, prior) for values in (best, factor, alive))
    image = torch.arange(images, device=device)[:, None]
    cell, anchor = torch.div(prior, anchors, rounding_mode='floor'), prior % anchors
    if rule.all_classes or not rule.rank_priors:
        values, label = cls[image, cell, anchor].float(), torch.zeros_like(prior)
        keep, ranked = _judge(values, factor[..., None], rule, inclusive)
        keep = keep & alive[..., None]
        if not rule.all_classes and 0 < rule.limit < prior.shape[1] * classes:
            slots = prior[..., None] * classes + torch.arange(classes, device=device)
            keys = _keys(ranked, keep, slots, rule)
            cutoff = keys.flatten(1).topk(rule.limit, sorted=False).values.amin(1)
            keep = keep & (keys >= cutoff[:, None, None])
    else:
        values, keep, label = best[..., None], alive[..., None], label[image, cell, anchor]
    preds = outputs.preds.grid(level, anchors)[image, cell, anchor].float()
    places = torch.stack((torch.full_like(prior, level), prior, label), 2)
    return keep, values, places, torch.cat((factor[..., None], preds), 2), has_nan


def _best_classes(cls: Tensor) -> tuple[Tensor, Tensor]:
    """Each prior's largest value that is not NaN, or NaN if all are; and its first class."""
    index = cls.nan_to_num(-np.inf, np.inf).max(3).indices  # a true -inf becomes the lowest number
    return cls.gather(3, index[..., None])[..., 0], index


def _judge(values: Tensor, factor: Tensor, rule: Rule, inclusive: bool) -> tuple[Tensor, Tensor]:
    """Whether each passes every floor, and the score that ranks it."""
    scores, factor = (values, factor) if rule.activated else (sigmoid(values), sigmoid(factor))
    cls_floor, factor_floor = (f if f >= 0 else -np.inf for f in rule[:2])
    alive = passes(scores, cls_floor, inclusive) & (factor >= factor_floor)
    if not rule.rank_fused and rule.fused_floor < 0:
        return alive, scores
    fused = power_product(scores, factor, (rule.a, rule.b))
    return alive & passes(fused, rule.fused_floor, inclusive), fused if rule.rank_fused else scores


def _keys(scores: Tensor, alive: Tensor, slots: Tensor, rule: Rule) -> Tensor:
    """Distinct integers that order by score and then by falling slot, as top-k's ties are not."""
    bits = scores.contiguous().view(torch.int32).long()
    if rule.activated and rule.cls_floor < 0:  # negative floats order against their bits
        bits = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    return (bits * 2**32 - slots).masked_fill(~alive, _LOSER)
