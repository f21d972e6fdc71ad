"""A twin ``PostProcX`` of each served stock head ``X``: that head with the mixin, and no more."""

from __future__ import annotations

import importlib
from typing import Any

from ..stack import MMDET2
from .dense.mixin import PostProcMixin
from .family import FAMILIES, family_of
from .query.mixin import PostProcQueryMixin
from .roi.mixin import PostProcRoIMixin

if not MMDET2:
    from ..views.mmdet3 import PostProcTTAModel  # noqa: F401


MIXINS = {cls.__name__: cls for cls in (PostProcMixin, PostProcQueryMixin, PostProcRoIMixin)}


def stock_class(name: str) -> type | None:
    """By its full name, if this stack has it."""
    module, _, own = name.rpartition('.')
    try:
        return getattr(importlib.import_module(module), own, None)
    except ModuleNotFoundError as error:
        if f'{module}.'.startswith(f'{error.name}.'):  # this module, and not one that it needs
            return None
        raise


def twin_of(cls: type) -> type | None:
    return TWINS.get(f'PostProc{cls.__name__}') if family_of(cls) else None


def _twin(full_name: str, stock: type) -> type:
    name = f'PostProc{stock.__name__}'
    doc = f'``{stock.__name__}`` with the post-processing of mmdet_postproc.'
    body: dict[str, Any] = {'__module__': __name__, '__doc__': doc}
    try:
        return type(name, (stock, MIXINS[FAMILIES[full_name].mixin]), body)
    except TypeError as error:  # someone has edited this stock head, and the others still work
        reason = str(error)

    def refuse(self: Any, *args: Any, **kwargs: Any) -> None:
        raise TypeError(reason)

    return type(name, (), {**body, '__init__': refuse})


_served = (f'{f.package}.{name}' for f in dict.fromkeys(FAMILIES.values()) for name in f.heads)
_twins = (_twin(name, cls) for name in _served for cls in filter(None, [stock_class(name)]))
TWINS = {twin.__name__: twin for twin in sorted(_twins, key=lambda twin: twin.__name__.lower())}
globals().update(TWINS)  # where pickle looks for them
