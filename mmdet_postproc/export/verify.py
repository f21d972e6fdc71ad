"""Holding a graph in ONNX Runtime against its detector in PyTorch."""

from __future__ import annotations

import time
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np
import torch

from ..errors import InputError
from ..runtime.common import Prediction
from .batches import Batch
from .compat import predictions

#: How far a detection's corners, in the network's pixels, and its score may be from its match's.
PIXELS, SCORE = 0.1, 1e-3
#: The runtimes round differently, which now and then puts a box on the other side of a threshold.
_MISSES = 0.01
#: Where scores nearly tie, PyTorch itself changes this much for noise in an image's last bits.
_NOISE, _MOST_MISSES = 1e-6, 0.25


class Round(NamedTuple):
    """One batch."""

    shape: tuple[int, ...]
    expected: int
    found: int
    #: The detections of either side that the other lacks, and how many rounding can explain.
    misses: int
    excused: float
    torch_seconds: float
    graph_seconds: float


def compare(session: Any, detector: Any, batches: Sequence[Batch]) -> list[Round]:
    def run_graph(batch: Batch) -> list[Prediction]:
        outputs = session.run(None, {name: part.numpy() for name, part in batch._asdict().items()})
        return [Prediction(d[c >= 0, :4], d[c >= 0, 4], c[c >= 0]) for d, c in zip(*outputs)]

    def run_torch(batch: Batch) -> list[Prediction]:
        return predictions(detector, batch)

    run_torch(batches[0]), run_graph(batches[0])  # the first call of each is slow
    rounds, generator = [], torch.Generator().manual_seed(0)
    for batch in batches:
        (expected, slow), (found, fast) = _timed(run_torch, batch), _timed(run_graph, batch)
        counts = [sum(len(each.scores) for each in side) for side in (expected, found)]
        misses, excused = _misses(expected, found, batch), _MISSES * sum(counts)
        if misses > excused:
            noise = 1 + _NOISE * torch.randn(batch.input.shape, generator=generator)
            unstable = _misses(
                expected, run_torch(batch._replace(input=batch.input * noise)), batch
            )
            excused = min(excused + 3 * unstable, _MOST_MISSES * sum(counts))
        rounds.append(Round._make((tuple(batch.input.shape), *counts, misses, excused, slow, fast)))
    return rounds


def _timed(run: Callable[[Batch], Any], batch: Batch) -> tuple[Any, float]:
    start = time.perf_counter()
    return run(batch), time.perf_counter() - start


def _misses(first: Sequence[Prediction], second: Sequence[Prediction], batch: Batch) -> int:
    return sum(map(unmatched, first, second, PIXELS / batch.scale_factor.amin(1).numpy()))


def unmatched(first: Prediction, second: Prediction, pixels: float) -> int:
    """How many detections of both are left when those that are alike are paired one to one."""
    order = np.argsort(second.scores)
    boxes, scores, labels = (field[order] for field in second)
    free = np.ones(len(order), bool)
    for box, score, label in zip(*first):
        near = slice(*np.searchsorted(scores, (score - SCORE, score + SCORE)))
        alike = free[near] & (labels[near] == label) & (abs(boxes[near] - box) <= pixels).all(1)
        if alike.any():
            free[near.start + np.where(alike, abs(scores[near] - score), np.inf).argmin()] = False
    return int(len(first.scores) - len(order) + 2 * free.sum())


def require_agreement(rounds: Sequence[Round]) -> None:
    # Over all batches too, since a batch with few detections has no room for one to cross over.
    misses, excused = sum(each.misses for each in rounds), sum(each.excused for each in rounds)
    if misses > excused or any(each.misses > each.excused + 2 for each in rounds):
        raise InputError(
            f'the graph disagrees with PyTorch, so nothing was written:\n\n{table(rounds)}\n\n'
            'If only some sizes fail, the network does not follow its input when it is traced: '
            'fix the input with --size and --batch'
        )
    if not any(each.expected for each in rounds):
        raise InputError(
            'the detector finds nothing in the images, so the graph could not be checked and '
            'nothing was written: give --images in which it finds objects'
        )


def table(rounds: Sequence[Round]) -> str:
    rows = [('Input', 'PyTorch', 'Graph', 'Unmatched', 'PyTorch, ms', 'Graph, ms')]
    for shape, expected, found, misses, _, slow, fast in rounds:
        counts = (f'{expected} boxes', f'{found} boxes', str(misses))
        rows.append(('x'.join(map(str, shape)), *counts, f'{slow * 1e3:.0f}', f'{fast * 1e3:.0f}'))  # type: ignore[arg-type]
    return '\n'.join(f'{row[0]:<16}' + ''.join(f'{cell:>13}' for cell in row[1:]) for row in rows)
