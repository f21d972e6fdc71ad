"""Validating single config values. Every error names the key, the value and what is allowed.

Each validator takes the key, for the message, and the unchecked value. It returns the value as a
plain Python type, or raises ``OptionError``.
"""

from __future__ import annotations

import difflib
import math
import numbers
import reprlib
from typing import TYPE_CHECKING, Any, Collection, Iterable, Mapping, NoReturn, Sequence

import numpy as np

from ...errors import OptionError
from .traits import UNLIMITED, HeadTraits

if TYPE_CHECKING:
    from typing_extensions import TypeGuard

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 80


def refuse(key: str, value: object, allowed: str) -> NoReturn:
    """Raise ``OptionError`` for a value. ``allowed`` tells the user what to do instead."""
    raise OptionError(f'{key}={_short.repr(value)} is not allowed: {allowed}')


def suggestion(word: object, known: Iterable[str]) -> str:
    """A "did you mean" hint with the closest known name, or '' if there is none."""
    folded = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(str(word).lower(), folded, n=1, cutoff=0.0)
    return f'did you mean {folded[nearest[0]]!r}?' if nearest else ''


def is_number(value: object) -> TypeGuard[float]:
    """Whether it is a real number, and neither a bool nor NaN."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and value == value


def is_sequence(value: object) -> TypeGuard[Sequence[Any]]:
    """Whether it is a list, a tuple, a range or an array with at least one axis."""
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, (list, tuple, range))


def number(key: str, value: object, low: float = -math.inf, high: float = math.inf) -> float:
    if not (is_number(value) and low <= value <= high and abs(value) < 1e30):
        refuse(key, value, f'give a finite number {_range_text(low, high)}'.strip())
    return float(value)


def _range_text(low: float, high: float) -> str:
    if low == -math.inf:
        return '' if high == math.inf else f'at most {high:g}'
    return f'at least {low:g}' if high == math.inf else f'from {low:g} to {high:g}'


def fraction(key: str, value: object) -> float:
    return number(key, value, 0, 1)


def positive(key: str, value: object) -> float:
    if not (is_number(value) and 1e-30 < value < 1e30):
        refuse(key, value, 'give a finite number above 0')
    return float(value)


def count(key: str, value: object) -> int:
    """A non-negative integer. None and -1 give ``UNLIMITED``."""
    if value is None or (is_number(value) and (value == -1 or value >= UNLIMITED)):
        return UNLIMITED
    if not (is_number(value) and value >= 0 and value == int(value)):
        refuse(key, value, 'give a whole number from 0 up, or -1 or None for no limit')
    return int(value)


def stock_count(key: str, test_cfg: Mapping[str, object], name: str, head: HeadTraits) -> int:
    """``nms_pre`` or ``max_per_img``, for which some stock heads take 0 as no limit."""
    limit = count(f'{key}.{name}', test_cfg.get(name))
    return UNLIMITED if limit == 0 and name in head.unlimited_at_zero else limit


def flag(key: str, value: object) -> bool:
    if not (isinstance(value, (numbers.Integral, np.bool_)) and value in (0, 1)):
        refuse(key, value, 'give True or False')
    return bool(value)


def choice(key: str, value: object, choices: Collection[str]) -> str:
    if not (isinstance(value, str) and value in choices):
        refuse(key, value, f'choose from {", ".join(choices)}; {suggestion(value, choices)}')
    return value


def resolved(value: Any) -> Any:
    """Build a lazy import from one of mmengine's pure-Python configs. Other values pass through."""
    return value.build() if type(value).__name__ in ('LazyObject', 'LazyAttr') else value


def section(key: str, value: object) -> dict[str, Any]:
    """A copy of a nested config dict, without the ``_delete_`` that merging can leave behind."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        refuse(key, value, 'give a dict')
    return {name: resolved(item) for name, item in value.items() if name != '_delete_'}


def known_keys(key: str, cfg: Mapping[str, object], known: Collection[str], hint: str = '') -> None:
    """Raise ``OptionError`` if ``cfg`` has a key that is not in ``known``."""
    for name, value in cfg.items():
        if name not in known:
            allowed = f'unknown key; {suggestion(name, known)} The keys are {", ".join(known)}.'
            refuse(f'{key}.{name}', value, allowed + hint)


def weights(key: str, value: object, models: int) -> list[float]:
    """One weight for each model; all 1 if none are given."""
    if value is None:
        return [1.0] * models
    if not (is_sequence(value) and len(value) == models):
        refuse(key, value, f'give one weight for each of the {models} models')
    checked = [number(key, weight, low=0) for weight in value]
    if models and not any(checked):
        refuse(key, value, 'at least one must be above 0')
    return checked
