"""Each kind of head at its usual size: what it asks of a device, and how long it takes there."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterable, NamedTuple

import torch
from torch import Tensor

from . import row_heads, zoo
from .heads import FULL_SIZE, compare, mapped
from .scenes import head_outputs
from .stand_in import Counts, OnDevice, Quirk, counting, moved
from .timing import Setup, race, require_equal, row, table, times

#: Each case's head, and what it changes in the packaged ``test_cfg``.
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    'FCOS': ('FCOSHead', {}),
    'FCOS, `score_thr=0.001`': ('FCOSHead', dict(score_thr=0.001)),
    'RetinaNet': ('RetinaHead', {}),
    'RetinaNet, `score_thr=0.001`': ('RetinaHead', dict(score_thr=0.001)),
    'GFL': ('GFLHead', {}),
    'YOLOX': ('YOLOXHead', {}),
    'SSD': ('SSDHead', {}),
    'RPN': ('RPNHead', {}),
    'RoI head': ('StandardRoIHead', {}),
    'RoI head, LVIS': ('StandardRoIHead, LVIS', {}),
    'Deformable DETR': ('DeformableDETRHead', {}),
}
_OWN_SIZES = {'SSDHead': (300, 300), 'YOLOXHead': (640, 640)}


class Job(NamedTuple):
    """A head with generated outputs."""

    head: Any
    outputs: Any
    logits: list[Tensor]
    metas: list[Any]
    predict: Callable[[Any], list[Any]]  # from such outputs to mmdet's results

    def on_stand_in(self, quirk: Quirk | None = None) -> tuple[list[Any], Counts]:
        """What only a first call moves, GFL's bins and a prompt's words, is not counted."""
        moved(self.head)
        for masks in getattr(self.head, 'cache_dict', {}).values():  # DDQ's
            if isinstance(masks, list):
                masks[:] = map(OnDevice, masks)
        outputs = _as_split(OnDevice, self.outputs)
        if hasattr(self.head, 'integral') or hasattr(self.head, 'max_text_len'):
            with counting(quirk):
                self.predict(outputs)
        with counting(quirk) as counts:
            return self.predict(outputs), counts

    def reads(self, counts: Counts) -> float:
        """All the bytes that were read, as a multiple of the logits'."""
        return counts.bytes_read / sum(own.numel() * own.element_size() for own in self.logits)


def job(
    name: str,
    is_twin: bool,
    size: tuple[int, int],
    batch: int,
    seed: int = 0,
    objects: int = 7,
    rows: Any = 1000,
    **test_cfg: Any,
) -> Job:
    """``rows`` is the number of queries or RoIs, or of RoIs a list with each image's."""
    metas, kind = [zoo.meta(*size)] * batch, is_twin or None
    if name in row_heads.ROI_HEADS:
        head = row_heads.build_roi(name, kind, **test_cfg)
        counts = rows if isinstance(rows, list) else [rows] * batch
        outputs: Any = row_heads.box_outputs(head, counts, objects, seed, size)
        return Job(
            head, outputs, outputs[1], metas, lambda o: row_heads.predict_boxes(head, o, metas)
        )
    if name in row_heads.QUERY_HEADS:
        head = row_heads.build_query(name, kind, **test_cfg)
        outputs = row_heads.query_outputs(head, rows, seed, batch)
        logits = [outputs[0][-1]]
        return Job(head, outputs, logits, metas, lambda o: row_heads.predict_query(head, o, metas))
    if name == 'RPNHead':
        head = row_heads.build_rpn(kind, **test_cfg)
    else:
        head = zoo.build_twin(name, test_cfg) if is_twin else zoo.build(name, None, test_cfg)
    # A few images over and over, as generating them takes longer than all the rest.
    outputs = head_outputs(head, size, objects, seed, min(batch, 3))
    outputs = mapped(lambda maps: maps[torch.arange(batch) % len(maps)], outputs)
    return Job(
        head, outputs, outputs[0], metas, lambda o: zoo.predict(head, o, metas, rescale=True)
    )


def unpacked(results: list[Any]) -> list[zoo.Result]:
    return [(row_heads.unpack_proposals if torch.is_tensor(r) else zoo.unpack)(r) for r in results]


def _as_split(move: Callable[[Tensor], Tensor], outputs: Any) -> Any:
    """Move the outputs. An RoI head's are then parts of one tensor, as mmdet passes them."""

    def images(own: Any) -> Any:
        if isinstance(own, list) and all(torch.is_tensor(t) and t.dim() == 2 for t in own):
            return list(move(torch.cat(own)).split([*map(len, own)]))
        return mapped(move, own)

    return tuple(map(images, outputs))


def _jobs(case: str, batch: int, setup: Setup) -> tuple[Job, Job]:
    """Of the stock head and of its twin."""
    name, test_cfg = CASES[case]
    size = (96, 128) if setup.quick else _OWN_SIZES.get(name, FULL_SIZE)
    rows = 120 if setup.quick else 300 if 'DETR' in name else 1000
    stock, twin = (
        job(name, is_twin, size, batch, setup.seed, rows=rows, **test_cfg)
        for is_twin in (False, True)
    )
    return stock, twin


def _require_same(case: str, ours: list[Any], theirs: list[Any]) -> None:
    for own, other in zip(unpacked(ours), unpacked(theirs)):
        require_equal(case, zoo.mismatch(own, other, len(other.scores)))


def counts(setup: Setup) -> None:
    """Launches, waits and bytes read off the CPU, beside stock's. It needs no GPU."""
    what = ('launches', 'waits', 'reads')
    columns = [f'{who} {each}' for each in what for who in ('Stock', 'Twin')]
    table('On a stand-in device', 'Head', 'Batch', *columns, 'KB to the host')
    for case in CASES:
        for batch in (1,) if setup.quick else (1, 4):
            stock, twin = _jobs(case, batch, setup)
            with counting(counts_cpu=True) as theirs:
                stock.predict(stock.outputs)
            on_cpu = twin.predict(twin.outputs)
            found, ours = twin.on_stand_in()
            _require_same(case, found, on_cpu)
            launches = len(theirs.launches), len(ours.launches)
            reads = times(stock.reads(theirs)), times(twin.reads(ours))
            row(case, batch, *launches, theirs.waits, ours.waits, *reads, sum(ours.downloads) >> 10)


def _timed(case: str, stock: Job, twin: Job, setup: Setup) -> Iterable[float]:
    if CASES[case][0] in zoo.HEADS:
        timing = compare(case, stock.head, twin.head, stock.outputs, stock.metas, setup)
        return timing.stock.steady, timing.twin.steady
    outputs = _as_split(lambda tensor: tensor.to(setup.device), stock.outputs)
    runs = {}
    for who, own in dict(stock=stock, twin=twin).items():
        own.head.to(setup.device)
        runs[who] = functools.partial(own.predict, outputs)
    _require_same(case, runs['twin'](), runs['stock']())
    return race(runs, setup).values()


def batches(setup: Setup) -> None:
    """Dense, two-stage and query heads at batch 1 and 16: the table for a GPU."""
    table(f'On {setup.device}', 'Head', 'Batch', 'Stock, ms', 'Twin, ms', 'Speed-up')
    for case in CASES:
        for batch in (2,) if setup.quick else (1, 16):
            stock, twin = _timed(case, *_jobs(case, batch, setup), setup)
            row(case, batch, stock, twin, times(stock / twin))
