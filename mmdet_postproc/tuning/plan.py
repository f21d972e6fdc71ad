"""The options of the search."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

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
    """Evenly spaced values for an axis of the grid.

    Args:
        start: The first value, from 0 to 1.
        stop: The last value, which is included if a whole number of steps reaches it.
        step: The positive distance between values.
        key: The option's name in error messages.

    Returns:
        At most ``MAX_AXIS`` ascending values.
    """
    start, stop = values.fraction(f'{key} START', start), values.fraction(f'{key} STOP', stop)
    if stop < start:
        refuse(f'{key} STOP', stop, f'it is below the start, {start}')
    count = math.floor((stop - start) / values.positive(f'{key} STEP', step) + 1e-9) + 1
    if count > MAX_AXIS:
        refuse(f'{key} STEP', step, f'it gives {count:,} values, and {_TOO_MANY}')
    return tuple(round(start + index * step, 9) for index in range(count))


@dataclass
class Plan:
    """The options of a search.

    None stands for the objective's default. An option that the objective does not use is an error.

    Args:
        objective: One of ``OBJECTIVES``.
        conf_thr: The grid's score thresholds. By default they span the detector's scores.
        nms_iou: The grid's IoU thresholds.
        refine: The last of ``REFINEMENTS`` to run.
        min_objects: A class with fewer objects gets no independent threshold and no cap.
        precision: The precision that ``recall-at-precision`` must reach.
        folds: The number of cross-validation folds.
        seed: For the folds and the bootstrap.
        each_class: True applies ``precision`` to each class, and a mapping sets targets by class.
            Under ``f1`` or ``lrp`` it must be a mapping, of minimum precisions for those classes.
        calibrate: Whether to fit a ``calibration``. On by default for ``map`` and for results
            files.
        operating_point: For ``map``, the objective of the thresholds that are added to its result.
        exportable: Search only the settings that ``export`` supports.
        beta: For ``f1``, optimise F-beta, in which recall counts this many times as much as
            precision.
        keep_classes: Sets ``postproc.keep_classes``, by the data set's names or by indices.
        merge_classes: Sets ``postproc.merge_classes`` likewise.
    """

    objective: str = 'f1'
    conf_thr: Sequence[float] | None = None
    nms_iou: Sequence[float] | None = None
    refine: str | None = None
    min_objects: int | None = None
    precision: float | None = None
    folds: int = 5
    seed: int = 0
    each_class: bool | Mapping[str, float] | None = None
    calibrate: bool | None = None
    operating_point: str | None = None
    exportable: bool = False
    beta: float | None = None
    keep_classes: Sequence[str | int] | None = None
    merge_classes: Mapping[str | int, Sequence[str | int]] | None = None

    def __post_init__(self) -> None:
        values.choice('objective', self.objective, OBJECTIVES)
        defaults: dict[str, object] = dict(calibrate=None, refine='caps', min_objects=20)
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
            min_objects=lambda key, value: _integer(key, value, 1),
            precision=values.fraction,
            each_class=_targets,
            calibrate=values.flag,
            beta=lambda key, value: values.number(key, value, 1 / MAX_BETA, MAX_BETA),
        )
        for key, check in checks.items():
            option = getattr(self, key)
            if key in defaults:
                setattr(self, key, defaults[key] if option is None else check(key, option))
            elif option is not None:
                name = self.threshold_objective if key in ('beta', 'precision') else self.objective
                subject = 'each_class' if key == 'min_objects' else f'the objective {name!r}'
                refuse(key, option, f'{subject} does not use it')
        self.folds = _integer('folds', self.folds, 2, MAX_FOLDS)
        self.seed = _integer('seed', self.seed, 0)
        self.exportable = values.flag('exportable', self.exportable)

    @property
    def class_options(self) -> dict[str, object]:
        """The keys of ``postproc`` that this plan sets before the search starts."""
        options = dict(keep_classes=self.keep_classes, merge_classes=self.merge_classes)
        return {key: value for key, value in options.items() if value is not None}

    @property
    def threshold_objective(self) -> str:
        return (self.operating_point or 'f1') if self.objective == 'map' else self.objective

    @property
    def has_precision_target(self) -> bool:
        return self.threshold_objective == 'recall-at-precision'

    @property
    def precision_target(self) -> float:
        """``precision``, or 0 under an objective that has none."""
        return self.precision or 0.0

    @property
    def nms_ious(self) -> tuple[float, ...]:
        """The grid's IoU thresholds."""
        return tuple(self.nms_iou or ())

    @property
    def refinements(self) -> tuple[str, ...]:
        """The steps of the threshold search that run."""
        return REFINEMENTS[: REFINEMENTS.index(self.refine) + 1]


def require_exportable_start(plan: Plan, start: Options) -> None:
    """The search may keep any part of the starting config, so that must be exportable too."""
    if plan.exportable and (reasons := start.unexportable()):
        refuse('exportable', True, f'the config has {"; ".join(reasons)}. Change that first')


def _targets(key: str, targets: object) -> bool | dict[str, float]:
    if not isinstance(targets, Mapping):
        return values.flag(key, targets)
    return {name: values.fraction(f'{key}.{name}', target) for name, target in targets.items()}


def _axis(key: str, axis: Sequence[float]) -> tuple[float, ...]:
    if not (values.is_sequence(axis) and len(axis)):
        refuse(key, axis, 'give a list of numbers from 0 to 1')
    if len(axis) > MAX_AXIS:
        refuse(key, axis, _TOO_MANY)
    return tuple(sorted({values.fraction(key, value) for value in axis}))


def _integer(key: str, value: float, low: int, high: float = math.inf) -> int:
    if not values.number(key, value, low, high).is_integer():
        refuse(key, value, 'give a whole number')
    return int(value)
