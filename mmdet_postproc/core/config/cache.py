"""Caching parsed configs by content, because users may edit a config between two calls."""

from __future__ import annotations

from typing import Any, Callable, Hashable, Mapping, TypeVar

import numpy as np

from ..registry import on_change
from .values import resolved

T = TypeVar('T')

_MAX_ENTRIES = 256
_PLAIN = frozenset((int, float, str, bool, type(None)))
_parsed: dict[Hashable, Any] = {}
on_change.append(_parsed.clear)


def _snapshot(value: object) -> object:
    """A key that is equal only for configs of the same content and types."""
    kind = type(value)
    if kind in _PLAIN:
        return kind, value
    if isinstance(value, dict):
        return dict, tuple([(name, _snapshot(item)) for name, item in dict.items(value)])
    if isinstance(value, (list, tuple)):
        kinds = tuple(map(type, value))
        return (kinds, tuple(value)) if _PLAIN.issuperset(kinds) else tuple(map(_snapshot, value))
    if isinstance(value, (np.ndarray, np.generic)):
        return kind, _snapshot(value.tolist())
    built = resolved(value)
    if built is not value:
        return _snapshot(built)
    if isinstance(value, Mapping) or hasattr(value, 'items'):
        return _snapshot(dict(value.items()))
    return kind, value if isinstance(value, Hashable) else repr(value)


def cached(parser: Callable[..., T], cfg: object, *context: Hashable) -> T:
    """``parser(cfg, *context)``, cached by the content of ``cfg``."""
    key = (parser, _snapshot(cfg), context)
    result = _parsed.get(key, _parsed)
    if result is _parsed:
        if len(_parsed) >= _MAX_ENTRIES:
            _parsed.clear()
        result = _parsed[key] = parser(cfg, *context)
    return result
