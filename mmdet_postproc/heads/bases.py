"""Puts a mixin in the one place among a head's bases where it gives right results.

That place is behind the user's classes, so that their overrides run and their ``super()`` calls
reach the plugin, and ahead of mmdet's, so that no stock head bypasses it. Python's own order gives
neither for every way of listing the bases, so a metaclass sets it.
"""

from __future__ import annotations

import inspect
from abc import ABCMeta
from typing import Any, Mapping

from ..core.config import values
from ..stack import MMDET2
from .declarations import Declarations, Profile
from .family import Family, refusal, stock_bases
from .head_options import HeadOptions
from .hooks import HOOKS

_DEFAULT_KEYS = ('fusion', 'threshold_on', 'topk_on', 'multi_label', 'voting')
_MAY_CHANGE_OUTPUTS = ('forward', 'forward_single', *HOOKS)


class Mixing(ABCMeta):
    """A mixin is a class that names its first family in its own body, as ``postproc_kind``."""

    def mro(cls) -> list[type]:
        plain = [base for base in super().mro() if base not in (Declarations, object)]
        ours = [base for base in plain if 'postproc_kind' in vars(base)]
        first_stock = min(map(plain.index, stock_bases(plain)), default=len(plain))
        ahead = [
            base
            for place, base in enumerate(plain)
            if base not in ours and (place < first_stock or isinstance(base, Mixing))
        ]
        behind = [base for base in plain if base not in ours + ahead]
        return [*ahead, *ours, *behind, Declarations, object]

    def __init__(cls, *args: Any, **keys: Any) -> None:
        super().__init__(*args, **keys)
        cls.postproc_profile = _profile(cls)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        head = super().__call__(*args, **kwargs)
        worker = head.postproc_profile.family(head).worker()
        HeadOptions(worker).check()  # bad options fail now, not at the first image
        return head

    @property
    def __signature__(cls) -> inspect.Signature:
        """The head's own constructor, which ``__call__`` would otherwise hide."""
        owners = (vars(base) for base in cls.__mro__ if 'postproc_kind' not in vars(base))
        signature = inspect.signature(next(own['__init__'] for own in owners if '__init__' in own))
        return signature.replace(parameters=list(signature.parameters.values())[1:])


def _profile(cls: Any) -> Profile:
    order = cls.__mro__
    place = next(i for i, base in enumerate(order) if 'postproc_kind' in vars(base))
    ahead, behind = order[:place], order[place + 1 : -2]
    kind, stock = order[place].postproc_kind, stock_bases(behind)
    own_kind = [own for own in stock.values() if issubclass(own, kind)]
    special = [own for own in own_kind if own is not kind and (own.replaces or own.decides)]
    family = [*special, *own_kind, kind][0]
    problem = refusal(behind) or _other_kind(order, stock, kind)
    problem = problem or _unserved_override(cls.__name__, family, ahead, behind)
    if problem is not None:
        raise TypeError(f'{cls.__name__}: {problem}')

    if cls.postproc_activation is not None:
        key = f'{cls.__name__}.postproc_activation'
        values.choice(key, cls.postproc_activation, ('sigmoid', 'softmax', 'none'))
    defaults: dict[str, Any] = {}
    for base in reversed(order):
        defaults.update(vars(base).get('postproc_defaults', {}))
    values.known_keys(f'{cls.__name__}.postproc_defaults', defaults, _DEFAULT_KEYS)

    traits = {'has_fields': not MMDET2, 'has_tta_cfg': MMDET2, **family.traits}
    traits['drops_empty_boxes'] = 'min_bbox_size' not in family.unread_keys
    traits['shares_cfg'] = any(hook in vars(base) for base in ahead for hook in HOOKS)
    decodes = cls.postproc_decode is not Declarations.postproc_decode
    if decodes or any(name in vars(base) for base in ahead for name in _MAY_CHANGE_OUTPUTS):
        traits['has_factor'] = None
    return Profile(order[place], family, traits, defaults, ahead)


def _other_kind(order: tuple[type, ...], stock: Mapping[type, Any], kind: Any) -> str | None:
    if sum('postproc_kind' in vars(base) for base in order) > 1:
        return 'it has two mixins of mmdet_postproc, and a head takes the one of its kind'
    for base, family in list(stock.items())[:1]:
        if not issubclass(family, kind):
            return f'{base.__name__} takes {family.mixin}'
    return None


def _unserved_override(
    name: str, family: type[Family], ahead: tuple[type, ...], behind: tuple[type, ...]
) -> str | None:
    """Describe a method that the plugin would pass over, if there is one."""
    stock = stock_bases(behind)
    for base in behind:
        for hook in filter(vars(base).__contains__, HOOKS):
            if base not in stock:
                return (
                    f'{base.__name__}.{hook} would never run. Order the bases as '
                    f'class {name}({base.__name__}, {next(iter(stock)).__name__}, {family.mixin})'
                )
            if stock[base].mixin != family.mixin:
                continue  # on mmdet 2 a query head is a dense head too, and uses none of that
            if not (issubclass(family, stock[base]) and stock[base].stands_in_for(base, hook)):
                return (
                    f'mmdet_postproc does not serve {base.__name__}: it has a {hook} of its own '
                    'that this release does not know. Move that into a subclass'
                )
    for base in ahead:
        for method in filter(vars(base).__contains__, family.bypasses):
            return (
                f'{base.__name__}.{method} would never run, because the plugin does that work '
                'itself. Override a hook round it and call super(), or register a suppression'
            )
    return None
