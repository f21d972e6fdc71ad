"""RTMDet-Ins, whose time goes into drawing masks."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from . import zoo
from .heads import mapped
from .scenes import head_outputs
from .timing import Setup, laps, require_equal, row, table, times

HEAD = 'RTMDetInsSepBNHead'


def mask_mismatch(ours: Any, theirs: Any) -> str | None:
    """How two results differ, beyond the few pixels in a million that rounding decides."""
    difference = zoo.mismatch(zoo.unpack(ours), zoo.unpack(theirs))
    if difference is None and ours.masks.shape != theirs.masks.shape:
        return f'masks of the shape {ours.masks.shape} against {theirs.masks.shape}'
    if difference is None and len(ours):
        # Equal scores come in any order, and a mask follows from its kernel alone.
        partners = torch.cdist(ours.kernels, theirs.kernels, p=1).argmin(1)
        wrong = sum(int((a != theirs.masks[b]).sum()) for a, b in zip(ours.masks, partners))
        return f'{wrong} pixels' if wrong > 2 + 5e-6 * ours.masks.numel() else None
    return difference


def masks(setup: Setup) -> None:
    """RTMDet-Ins with masks that each cover an object, and with masks of noise."""
    columns = ('Stock, ms', 'Twin, ms', 'Speed-up', 'From cold caches')
    table('RTMDet-Ins, 640x640', 'Masks', 'Count', 'Pixels set', 'Drawn at', *columns)
    if HEAD not in zoo.HEADS:
        row('mmdet 2 has no such head', *[None] * 7)
        return
    size = (96, 128) if setup.quick else (640, 640)
    heads = dict(stock=zoo.build(HEAD), twin=zoo.build_twin(HEAD))
    cls, preds, kernels, features = head_outputs(heads['stock'], size, 60, setup.seed)
    torch.manual_seed(setup.seed)
    scenes = dict(objects=kernels, noise=mapped(torch.randn_like, kernels))
    for scene, rescale in (('objects', True), ('objects', False), ('noise', True)):
        outputs = mapped(lambda t: t.to(setup.device), (cls, preds, scenes[scene], features))
        predict = partial(zoo.predict, outputs=outputs, metas=[zoo.meta(*size)], rescale=rescale)
        runs = {name: partial(predict, head.to(setup.device)) for name, head in heads.items()}
        ours = runs['twin']()[0]
        require_equal(f'masks of {scene}', mask_mismatch(ours, runs['stock']()[0]))
        share = f'{int(ours.masks.count_nonzero()) / ours.masks.numel():.1%}'
        stock, twin = laps(runs, setup).values()
        cells = stock.steady, twin.steady, *(times(a / b) for a, b in zip(stock, twin))
        row(scene, len(ours), share, '{}x{}'.format(*ours.masks.shape[1:]), *cells)
