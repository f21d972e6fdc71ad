"""What a user may ask of the search."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..core.options import values
from ..core.options.values import refuse

OBJECTIVES = ('f1', 'map', 'lrp', 'recall-at-precision')
#: The steps of a threshold search, in their order.
REFINEMENTS = ('grid', 'single', 'per-class', 'caps')
#: The most values on one axis of the grid: 0 to 1 in steps of 0.01.
MAX_AXIS = 101
MAX_FOLDS = 20
_TOO_MANY = f'an axis of the grid holds at most {MAX_AXIS} values'


def steps(start: float, stop: float, step: float, key: str = 'range') -> tuple[float, ...]:
    """The values from ``start`` to ``stop``, both included."""
    start, stop = values.fraction(f'{key} START', start), values.fraction(f'{key} STOP', stop)
    if stop < start:
        refuse(f'{key} STOP', stop, f'it is below the start, {start}')
    count = math.floor((stop - start) / values.positive(f'{key} STEP', step) + 1e-9) + 1
    if count > MAX_AXIS:
        refuse(f'{key} STEP', step, f'it gives {count:,} values, and {_TOO_MANY}')
    return tuple(round(start + index * step, 9) for index in range(count))


@dataclass
class Plan:
    """The search's options. None stands for the objective's default.

    An option that the objective would not use is an error.
    """

    objective: str = 'f1'
    conf_thr: Any = None  # a sequence of values
    nms_iou: Any = None  # a sequence of values
    #: The last of ``REFINEMENTS`` to run.
    refine: Any = None
    #: A class with fewer objects keeps the global threshold and gets no cap.
    min_objects: Any = None
    #: The precision that ``recall-at-precision`` must reach.
    precision: Any = None
    folds: int = 5
    #: For the folds and the bootstrap.
    seed: int = 0

    def __post_init__(self) -> None:
        values.choice('objective', self.objective, OBJECTIVES)
        grid = steps(0.25, 0.95, 0.05)
        defaults: dict[str, Any] = dict(conf_thr=grid, nms_iou=grid, refine='caps', min_objects=20)
        if self.objective == 'map':
            defaults = dict(nms_iou=steps(0.3, 0.7, 0.1))
        elif self.objective == 'recall-at-precision':
            defaults['precision'] = 0.9
        checks = dict(
            conf_thr=_axis,
            nms_iou=_axis,
            refine=lambda key, value: values.choice(key, value, REFINEMENTS),
            min_objects=lambda key, value: _whole(key, value, 1),
            precision=values.fraction,
        )
        for key, check in checks.items():
            given = getattr(self, key)
            if key in defaults:
                setattr(self, key, defaults[key] if given is None else check(key, given))
            elif given is not None:
                refuse(key, given, f'the objective {self.objective!r} does not use it')
        self.folds = _whole('folds', self.folds, 2, MAX_FOLDS)
        self.seed = _whole('seed', self.seed, 0)


def _axis(key: str, given: Sequence[float]) -> tuple[float, ...]:
    if not (values.is_sequence(given) and len(given)):
        refuse(key, given, 'give a list of numbers from 0 to 1')
    if len(given) > MAX_AXIS:
        refuse(key, given, _TOO_MANY)
    return tuple(sorted({values.fraction(key, value) for value in given}))


def _whole(key: str, value: Any, low: int, high: float = math.inf) -> int:
    if not values.number(key, value, low, high).is_integer():
        refuse(key, value, 'give a whole number')
    return int(value)
