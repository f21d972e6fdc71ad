"""Timing contenders side by side, and printing the table."""

from __future__ import annotations

import time
from statistics import median
from typing import Any, Callable, Mapping, NamedTuple

import torch


class Setup(NamedTuple):
    device: str
    seed: int
    quick: bool


class Lap(NamedTuple):
    """Median milliseconds."""

    steady: float  # among repeated calls
    cold: float  # of the first call after the others have had their turn and filled the caches


def laps(contenders: Mapping[str, Callable[[], Any]], setup: Setup) -> dict[str, Lap]:
    """After a warm-up the contenders take turns, so that drift hits all alike.

    A turn is repeated calls for 30 ms, or one call if that takes longer.
    """
    turns: dict[str, list[list[float]]] = {name: [] for name in contenders}
    for contender in contenders.values():
        contender()
    rounds, deadline = 0, _now(setup) + (0 if setup.quick else 1.0)
    while rounds < (1 if setup.quick else 5) or _now(setup) < deadline:
        for name, contender in contenders.items():
            turn: list[float] = []
            while not turn or (sum(turn) < 30 and not setup.quick):
                start = _now(setup)
                contender()
                turn.append(1e3 * (_now(setup) - start))
            turns[name].append(turn)
        rounds += 1
    return {
        name: Lap(median(ms for turn in own for ms in turn), median(turn[0] for turn in own))
        for name, own in turns.items()
    }


def race(contenders: Mapping[str, Callable[[], Any]], setup: Setup) -> dict[str, float]:
    return {name: lap.steady for name, lap in laps(contenders, setup).items()}


def _now(setup: Setup) -> float:
    if setup.device.startswith('cuda'):
        torch.cuda.synchronize()
    return time.perf_counter()


def require_equal(case: str, difference: str | None) -> None:
    if difference is not None:
        raise SystemExit(f'{case}: the answers differ: {difference}')


def table(title: str, *columns: str) -> None:
    print(f'\n### {title}\n')
    row(*columns)
    row(*['---'] * len(columns))


def row(*cells: Any) -> None:
    print('|', ' | '.join(map(_cell, cells)), '|', flush=True)


def times(ratio: float) -> str:
    return f'{ratio:,.{1 if ratio < 20 else 0}f}x'


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f'{value:,.0f}' if value >= 100 else f'{value:.3g}'
    return '-' if value is None else f'{value:,}' if isinstance(value, int) else str(value)
