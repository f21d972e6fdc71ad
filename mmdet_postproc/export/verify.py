"""Comparing a graph in ONNX Runtime with its detector in PyTorch."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Callable, NamedTuple, Sequence

import numpy as np
import torch

from ..errors import InputError
from ..runtime.common import Prediction
from .batches import Batch
from .compat import predictions

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

#: The maximum difference of two matching detections: in input pixels for a corner, and in score.
PIXEL_TOLERANCE, SCORE_TOLERANCE = 0.1, 1e-3
#: The runtimes round differently, which occasionally moves a box across a threshold.
_UNMATCHED_FRACTION = 0.01
#: With nearly tied scores, PyTorch's own result changes under this relative input noise. That
#: change is allowed too, up to this fraction.
_NOISE, _MAX_UNMATCHED_FRACTION = 1e-6, 0.25


class BatchComparison(NamedTuple):
    """The detection counts and run times of PyTorch (expected) and the graph (actual)."""

    shape: tuple[int, ...]
    expected: int
    actual: int
    #: The detections of either side without a match, and how many rounding can explain.
    mismatches: int
    allowed: float
    torch_seconds: float
    graph_seconds: float


def compare(
    session: InferenceSession, detector: torch.nn.Module, batches: Sequence[Batch]
) -> list[BatchComparison]:
    """Run each batch in both runtimes, and count the detections that differ."""

    def run_graph(batch: Batch) -> list[Prediction]:
        outputs = session.run(None, {name: part.numpy() for name, part in batch._asdict().items()})
        return [Prediction(d[c >= 0, :4], d[c >= 0, 4], c[c >= 0]) for d, c in zip(*outputs)]

    def run_torch(batch: Batch) -> list[Prediction]:
        return predictions(detector, batch)

    # Warm up both runtimes.
    run_torch(batches[0])
    run_graph(batches[0])
    comparisons, generator = [], torch.Generator().manual_seed(0)
    for batch in batches:
        expected, torch_seconds = _timed(run_torch, batch)
        actual, graph_seconds = _timed(run_graph, batch)
        expected_count = sum(len(image.scores) for image in expected)
        actual_count = sum(len(image.scores) for image in actual)
        total = expected_count + actual_count
        mismatches = _count_unmatched(expected, actual, batch)
        allowed = _UNMATCHED_FRACTION * total
        if mismatches > allowed:
            noise = 1 + _NOISE * torch.randn(batch.input.shape, generator=generator)
            perturbed = run_torch(batch._replace(input=batch.input * noise))
            unstable = _count_unmatched(expected, perturbed, batch)
            allowed = min(allowed + 3 * unstable, _MAX_UNMATCHED_FRACTION * total)
        comparisons.append(
            BatchComparison(
                shape=tuple(batch.input.shape),
                expected=expected_count,
                actual=actual_count,
                mismatches=mismatches,
                allowed=allowed,
                torch_seconds=torch_seconds,
                graph_seconds=graph_seconds,
            )
        )
    return comparisons


def _timed(
    run: Callable[[Batch], list[Prediction]], batch: Batch
) -> tuple[list[Prediction], float]:
    start = time.perf_counter()
    return run(batch), time.perf_counter() - start


def _count_unmatched(
    first: Sequence[Prediction], second: Sequence[Prediction], batch: Batch
) -> int:
    return sum(map(unmatched, first, second, PIXEL_TOLERANCE / batch.scale_factor.amin(1).numpy()))


def unmatched(first: Prediction, second: Prediction, pixels: float) -> int:
    """The number of detections, on both sides, left over after one-to-one matching."""
    order = np.argsort(second.scores)
    boxes, scores, labels = (field[order] for field in second)
    is_unpaired = np.ones(len(order), bool)
    for box, score, label in zip(*first):
        window = slice(*np.searchsorted(scores, (score - SCORE_TOLERANCE, score + SCORE_TOLERANCE)))
        is_close = (
            is_unpaired[window]
            & (labels[window] == label)
            & (abs(boxes[window] - box) <= pixels).all(1)
        )
        if is_close.any():
            distances = np.where(is_close, abs(scores[window] - score), np.inf)
            is_unpaired[window.start + distances.argmin()] = False
    return int(len(first.scores) - len(order) + 2 * is_unpaired.sum())


def require_agreement(comparisons: Sequence[BatchComparison]) -> None:
    """Raise if too many detections differ, or if there were none to compare."""
    mismatches = sum(result.mismatches for result in comparisons)
    allowed = sum(result.allowed for result in comparisons)
    # Each batch gets a slack of 2, since 1% of a few detections allows none to cross a threshold.
    has_bad_batch = any(result.mismatches > result.allowed + 2 for result in comparisons)
    if mismatches > allowed or has_bad_batch:
        raise InputError(
            f'the graph disagrees with PyTorch, so nothing was written:\n\n{table(comparisons)}\n\n'
            'If only some sizes fail, tracing has frozen a size inside the network: '
            'export a fixed input shape with --size and --batch'
        )
    if not any(result.expected for result in comparisons):
        raise InputError(
            'the detector finds nothing in the images, so the graph could not be checked and '
            'nothing was written: give --images in which it finds objects'
        )


def table(comparisons: Sequence[BatchComparison]) -> str:
    """The comparisons as a text table, with one row for each batch."""
    rows = [['Input', 'PyTorch', 'Graph', 'Unmatched', 'PyTorch, ms', 'Graph, ms']]
    for result in comparisons:
        shape = 'x'.join(map(str, result.shape))
        counts = f'{result.expected} boxes', f'{result.actual} boxes', str(result.mismatches)
        times = f'{result.torch_seconds * 1e3:.0f}', f'{result.graph_seconds * 1e3:.0f}'
        rows.append([shape, *counts, *times])
    return '\n'.join(f'{row[0]:<16}' + ''.join(f'{cell:>13}' for cell in row[1:]) for row in rows)
