"""Generate the twins: for each supported stock head ``X``, ``PostProcX`` adds the mixin."""

from __future__ import annotations

import importlib

from ..stack import MMDET2
from .dense.mixin import PostProcMixin
from .family import FAMILIES, family_of
from .query.mixin import PostProcQueryMixin
from .roi.mixin import PostProcRoIMixin

if not MMDET2:
    from ..views.mmdet3 import PostProcTTAModel  # noqa: F401


MIXINS = {cls.__name__: cls for cls in (PostProcMixin, PostProcQueryMixin, PostProcRoIMixin)}


def stock_class(name: str) -> type | None:
    """Import a class by its qualified name. Return None if the installed mmdet lacks it."""
    module, _, class_name = name.rpartition('.')
    try:
        return getattr(importlib.import_module(module), class_name, None)
    except ModuleNotFoundError as error:
        if f'{module}.'.startswith(f'{error.name}.'):  # the module itself, not a dependency
            return None
        raise


def twin_of(cls: type) -> type | None:
    """Return the twin of a stock head class, or None if it has none."""
    return TWINS.get(f'PostProc{cls.__name__}') if family_of(cls) else None


def _twin(full_name: str, stock: type) -> type:
    name = f'PostProc{stock.__name__}'
    doc = f'``{stock.__name__}`` with the post-processing of mmdet_postproc.'
    body: dict[str, object] = {'__module__': __name__, '__doc__': doc}
    try:
        return type(name, (stock, MIXINS[FAMILIES[full_name].mixin]), body)
    except TypeError as error:  # a modified stock head must not break the other twins
        reason = str(error)

    def raise_reason(self: object, *args: object, **kwargs: object) -> None:
        raise TypeError(reason)

    return type(name, (), {**body, '__init__': raise_reason})


_supported = (f'{f.package}.{name}' for f in dict.fromkeys(FAMILIES.values()) for name in f.heads)
_twins = (_twin(name, cls) for name in _supported for cls in filter(None, [stock_class(name)]))
TWINS = {twin.__name__: twin for twin in sorted(_twins, key=lambda twin: twin.__name__.lower())}
globals().update(TWINS)  # where pickle looks for them
