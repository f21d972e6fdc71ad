"""The ``nms`` dict."""

from __future__ import annotations

import inspect
import math
from functools import partial
from typing import Any, Callable, Mapping, NamedTuple

import numpy as np

from ...config import values
from ...config.per_class import Classes
from ...config.traits import UNLIMITED
from ...config.values import refuse
from ...kernels.greedy import DECAYS
from ...kernels.overlap import METRICS
from ...kernels.wbf import CONF_TYPES
from ...registry import SUPPRESSIONS, SuppressionFunction, from_operator
from . import mmcv_methods

mmcv_methods.register()

_REQUIRED = object()
_SHARED_KEYS = ('type', 'class_agnostic', 'max_num', 'split_thr')
_STALE_KEY_HINT = ' If it comes from a base config, add _delete_=True to the dict.'

#: The keys of each built-in method, with their defaults.
METHODS: dict[str, dict[str, Any]] = {
    'nms': dict(iou_threshold=_REQUIRED, metric='iou', offset=0, score_threshold=0),
    'soft_nms': dict(
        iou_threshold=0.3, method='linear', sigma=0.5, min_score=1e-3, metric='iou', offset=0
    ),
    'matrix_nms': dict(kernel='gaussian', sigma=2.0, min_score=1e-3),
    # conf_type None: 'max' for the boxes of one head, 'matched_avg' for several views or models.
    'wbf': dict(iou_threshold=0.55, conf_type=None, allows_overflow=False),
}


class Method(NamedTuple):
    """A checked ``nms`` dict."""

    type: str
    #: The method's own keys, with their defaults filled in.
    params: Mapping[str, Any]
    class_agnostic: bool = False
    max_num: int = UNLIMITED
    #: Set for a method that is not built in. It is called with all boxes and their groups.
    function: SuppressionFunction | None = None

    @property
    def decays(self) -> bool:
        """Whether running it twice would lower a score twice."""
        return self.type in ('soft_nms', 'matrix_nms')


def _offset(key: str, value: object) -> int:
    if not (values.is_number(value) and value in (0, 1)):
        refuse(key, value, 'give 0 or 1')
    return int(value)


def _conf_type(key: str, value: object) -> str | None:
    return None if value is None else values.choice(key, value, CONF_TYPES)


_CHECKS: dict[str, Callable[[str, object], object]] = {
    'allows_overflow': values.flag,
    'conf_type': _conf_type,
    'kernel': partial(values.choice, choices=('linear', 'gaussian')),
    'method': partial(values.choice, choices=DECAYS),
    'metric': partial(values.choice, choices=METRICS),
    'min_score': values.fraction,
    'offset': _offset,
    'score_threshold': partial(values.number, low=-math.inf, high=1),
    'sigma': values.positive,
}


def parse_nms(key: str, cfg: object, classes: Classes) -> Method | None:
    """Check an ``nms`` dict, which errors call ``key``. None stands for no suppression."""
    if cfg is None:
        return None
    options = values.section(key, cfg)
    name, function = _method(f'{key}.type', options.pop('type', 'nms'))
    agnostic = values.flag(f'{key}.class_agnostic', options.pop('class_agnostic', False))
    # As in mmcv, 0 means no limit.
    max_num = values.count(f'{key}.max_num', options.pop('max_num', None)) or UNLIMITED
    options.pop('split_thr', None)
    if function is None:
        params = _built_in_params(key, name, options, classes)
        return Method(name, params, agnostic, max_num)
    _check_registered_params(key, options, function)
    return Method(name, options, agnostic, max_num, function)


def _method(key: str, name: object) -> tuple[str, SuppressionFunction | None]:
    if callable(name):  # mmengine's pure-Python configs write `type=nms`
        if not str(name.__module__).startswith('mmcv.'):
            return repr(name), from_operator(name)
        name = getattr(name, '__name__', name)
    elif isinstance(name, str) and name.startswith('mmcv.ops.'):  # and this when they are dumped
        name = name.rpartition('.')[2]
    name = values.choice(key, name, [*METHODS, *SUPPRESSIONS])
    return name, SUPPRESSIONS.get(name)


def _built_in_params(
    key: str, name: str, options: dict[str, object], classes: Classes
) -> dict[str, Any]:
    defaults = METHODS[name]
    if 'iou_thr' in options and 'iou_threshold' in defaults:  # mmcv's older spelling
        if 'iou_threshold' in options:
            refuse(f'{key}.iou_thr', options['iou_thr'], 'iou_threshold is set too: give only that')
        options['iou_threshold'] = options.pop('iou_thr')
    values.known_keys(key, options, [*defaults, *_SHARED_KEYS], _STALE_KEY_HINT)
    params = {**defaults, **options}
    for param, value in params.items():
        if value is _REQUIRED:
            refuse(key, options, f'type {name!r} needs {param}, a number from 0 to 1')
        if param == 'iou_threshold':
            default = None if defaults[param] is _REQUIRED else defaults[param]
            table = classes.table(f'{key}.{param}', value, values.fraction, default)
            params[param] = np.array(table, np.float64)
        else:
            params[param] = _CHECKS[param](f'{key}.{param}', value)
    return params


def _check_registered_params(
    key: str, options: dict[str, object], function: SuppressionFunction
) -> None:
    """Check the keys against the method's signature, after its boxes and scores."""
    extra = list(inspect.signature(function).parameters.values())[2:]
    named = [p for p in extra if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    if not any(p.kind == p.VAR_KEYWORD for p in extra):
        values.known_keys(key, options, [*(p.name for p in named), *_SHARED_KEYS], _STALE_KEY_HINT)
    for param in named:
        if param.default is param.empty and param.name not in options:
            refuse(key, options, f'this type needs {param.name}')
    if values.is_number(options.get('iou_threshold')):
        values.fraction(f'{key}.iou_threshold', options['iou_threshold'])
