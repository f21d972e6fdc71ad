"""What a user may ask of the search."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..core.config import values
from ..core.config.values import refuse
from ..core.options import Options

THRESHOLD_OBJECTIVES = ('f1', 'lrp', 'recall-at-precision')
OBJECTIVES = (*THRESHOLD_OBJECTIVES, 'map')
#: The steps of a threshold search, in their order.
REFINEMENTS = ('grid', 'single', 'per-class', 'caps')
#: The most values on one axis of the grid: 0 to 1 in steps of 0.01.
MAX_AXIS = 101
MAX_FOLDS = 20
MAX_BETA = 100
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
    conf_thr: Any = None  # a sequence of values; by default they span the detector's scores
    nms_iou: Any = None  # a sequence of values
    #: The last of ``REFINEMENTS`` to run.
    refine: Any = None
    #: A class with fewer objects fits no threshold by itself, and gets no cap.
    min_objects: Any = None
    #: The precision that ``recall-at-precision`` must reach.
    precision: Any = None
    folds: int = 5
    #: For the folds and the resamples.
    seed: int = 0
    #: True holds each class to ``precision``. A mapping gives some classes targets of their own.
    #: Under ``f1`` or ``lrp`` it must be a mapping: a precision floor for those classes only.
    each_class: Any = None
    #: Whether to fit a ``calibration``. By default, for ``map`` and for a results file.
    calibrate: Any = None
    #: For ``map``: the objective of the thresholds that go on top of its result.
    operating_point: Any = None
    #: Search only what ``export`` can carry.
    exportable: bool = False
    #: For ``f1``: recall counts this many times as much as precision, which gives F-beta.
    beta: Any = None

    def __post_init__(self) -> None:
        values.choice('objective', self.objective, OBJECTIVES)
        defaults: dict[str, Any] = dict(calibrate=None, refine='caps', min_objects=20)
        refinements: Sequence[str] = REFINEMENTS
        if self.objective == 'map':
            defaults.update(nms_iou=steps(0.3, 0.7, 0.1), operating_point='f1')
            refinements = REFINEMENTS[1:]
        else:
            defaults.update(conf_thr=None, nms_iou=steps(0.1, 0.8, 0.05))
        if self.has_precision_target:
            defaults.update(precision=0.9, each_class=False)
            if self.each_class:
                defaults['refine'], refinements = 'per-class', ['per-class']
                del defaults['min_objects']
        elif isinstance(self.each_class, Mapping):
            defaults.update(each_class=None)
        elif self.each_class:
            refuse(
                'each_class',
                self.each_class,
                f'the objective {self.threshold_objective!r} does not use it without targets: '
                'name the classes, as in --each-class person=0.85',
            )
        if self.threshold_objective == 'f1':
            defaults.update(beta=1.0)
        checks = dict(
            operating_point=lambda key, value: values.choice(key, value, THRESHOLD_OBJECTIVES),
            conf_thr=_axis,
            nms_iou=_axis,
            refine=lambda key, value: values.choice(key, value, refinements),
            min_objects=lambda key, value: _whole(key, value, 1),
            precision=values.fraction,
            each_class=_targets,
            calibrate=values.flag,
            beta=lambda key, value: values.number(key, value, 1 / MAX_BETA, MAX_BETA),
        )
        for key, check in checks.items():
            given = getattr(self, key)
            if key in defaults:
                setattr(self, key, defaults[key] if given is None else check(key, given))
            elif given is not None:
                name = self.threshold_objective if key in ('beta', 'precision') else self.objective
                user = 'each_class' if key == 'min_objects' else f'the objective {name!r}'
                refuse(key, given, f'{user} does not use it')
        self.folds = _whole('folds', self.folds, 2, MAX_FOLDS)
        self.seed = _whole('seed', self.seed, 0)
        self.exportable = values.flag('exportable', self.exportable)

    @property
    def threshold_objective(self) -> str:
        return (self.operating_point or 'f1') if self.objective == 'map' else self.objective

    @property
    def has_precision_target(self) -> bool:
        return self.threshold_objective == 'recall-at-precision'


def require_exportable_start(plan: Plan, start: Options) -> None:
    """The search may keep any part of the setting that it starts from."""
    if plan.exportable and (reasons := start.unexportable()):
        refuse('exportable', True, f'the config has {"; ".join(reasons)}. Change that first')


def _targets(key: str, given: Any) -> Any:
    if not isinstance(given, Mapping):
        return values.flag(key, given)
    return {name: values.fraction(f'{key}.{name}', target) for name, target in given.items()}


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
