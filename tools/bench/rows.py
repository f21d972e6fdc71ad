"""RoI heads, the RPN and query heads against their stock heads."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Iterator, Mapping, NamedTuple

from . import row_heads, zoo
from .heads import FULL_SIZE, class_by_class, mapped
from .scenes import head_outputs
from .timing import Setup, laps, require_equal, row, table, times

_QUERIES = {'DETRHead': 100, 'DeformableDETRHead': 300, 'DINOHead': 900}


class Job(NamedTuple):
    """How to build a stock head or, given True, its twin; and how to get its detections."""

    build: Callable[..., Any]
    outputs: Callable[[Any], Any]
    predict: Callable[[Any, Any], Any]
    unpack: Callable[[Any], zoo.Result] = zoo.unpack

    def runs(self, case: str, setup: Setup) -> Mapping[str, Callable[[], Any]]:
        """The calls to time, once their answers have been compared."""
        heads = dict(stock=self.build(), twin=self.build(True))
        outputs = mapped(lambda tensor: tensor.to(setup.device), self.outputs(heads['stock']))
        runs = {k: partial(self.predict, v.to(setup.device), outputs) for k, v in heads.items()}
        theirs, ours = (self.unpack(run()[0]) for run in runs.values())
        cfg = heads['stock'].test_cfg
        if 'score_thr' in cfg and zoo.mismatch(ours, theirs, cfg['max_per_img']):
            heads['stock'].test_cfg = zoo.ConfigDict(cfg, nms=None, max_per_img=-1)
            theirs = class_by_class(self.unpack(runs['stock']()[0]), cfg)
            heads['stock'].test_cfg = cfg
        require_equal(case, zoo.mismatch(ours, theirs, cfg['max_per_img']))
        return runs


def roi_job(name: str, count: int, seed: int) -> Job:
    return Job(
        partial(row_heads.build_roi, name),
        lambda head: row_heads.box_outputs(head, [count], 7, seed, FULL_SIZE),
        partial(row_heads.predict_boxes, metas=[zoo.meta(*FULL_SIZE)]),
    )


def rpn_job(size: tuple[int, int], seed: int, **test_cfg: Any) -> Job:
    return Job(
        partial(row_heads.build_rpn, **test_cfg),
        lambda head: head_outputs(head, size, 60, seed),
        partial(zoo.predict, metas=[zoo.meta(*size)]),
        row_heads.unpack_proposals,
    )


def query_job(name: str, count: int, seed: int, **test_cfg: Any) -> Job:
    return Job(
        partial(row_heads.build_query, name, **test_cfg),
        lambda head: row_heads.query_outputs(head, count, seed),
        partial(row_heads.predict_query, metas=[zoo.meta(*FULL_SIZE)], rescale=True),
    )


def _jobs(setup: Setup) -> Iterator[tuple[str, str, Job]]:
    count, size = (30, (96, 128)) if setup.quick else (1000, FULL_SIZE)
    for name, classes in (('StandardRoIHead', 80), ('StandardRoIHead, LVIS', 1203)):
        yield name, f'{count:,} RoIs, {classes:,} classes', roi_job(name, count, setup.seed)
    yield 'RPNHead', '{}x{}'.format(*size), rpn_job(size, setup.seed)
    for name in filter(row_heads.QUERY_HEADS.__contains__, _QUERIES):
        yield name, f'{_QUERIES[name]} queries', query_job(name, _QUERIES[name], setup.seed)


def rows(setup: Setup) -> None:
    """RoI heads, the RPN and query heads, with their packaged configs."""
    columns = ('Stock, ms', 'Twin, ms', 'Speed-up', 'From cold caches')
    table('Two-stage and query heads', 'Head', 'Input', *columns)
    for name, case, job in _jobs(setup):
        stock, twin = laps(job.runs(name, setup), setup).values()
        row(name, case, stock.steady, twin.steady, *(times(a / b) for a, b in zip(stock, twin)))
