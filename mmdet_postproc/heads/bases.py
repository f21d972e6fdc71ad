"""The metaclass that positions a mixin in a head's method resolution order (MRO).

The mixin must follow the user's classes, so that their overrides run and their ``super()`` calls
reach the plugin. It must precede mmdet's classes, so that no stock head bypasses it. Python's
default MRO does not guarantee this for every order of the bases.
"""

from __future__ import annotations

import inspect
from abc import ABCMeta
from typing import Any, Mapping

from torch import nn

from ..core.config import values
from ..stack import MMDET2
from .declarations import Declarations, HeadProfile
from .family import Family, refusal, stock_bases
from .head_options import HeadOptions
from .hooks import HOOKS

_DEFAULT_KEYS = ('fusion', 'threshold_on', 'topk_on', 'multi_label', 'voting')
_MAY_CHANGE_OUTPUTS = ('forward', 'forward_single', *HOOKS)


class MixinMeta(ABCMeta):
    """Metaclass of the mixins, which are the classes that define ``postproc_kind``."""

    def mro(cls) -> list[type]:
        default = [base for base in super().mro() if base not in (Declarations, object)]
        mixins = [base for base in default if 'postproc_kind' in vars(base)]
        first_stock = min(map(default.index, stock_bases(default)), default=len(default))
        ahead = [
            base
            for index, base in enumerate(default)
            if base not in mixins and (index < first_stock or isinstance(base, MixinMeta))
        ]
        behind = [base for base in default if base not in mixins + ahead]
        return [*ahead, *mixins, *behind, Declarations, object]

    def __init__(cls, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        cls.postproc_profile = _profile(cls)

    def __call__(cls, *args: object, **kwargs: object) -> nn.Module:
        head = super().__call__(*args, **kwargs)
        worker = head.postproc_profile.family(head).worker()
        HeadOptions(worker).check()  # bad options fail now, not at the first image
        return head

    @property
    def __signature__(cls) -> inspect.Signature:
        """The signature of the head's constructor, which ``__call__`` would otherwise hide."""
        namespaces = (vars(base) for base in cls.__mro__ if 'postproc_kind' not in vars(base))
        signature = inspect.signature(
            next(namespace['__init__'] for namespace in namespaces if '__init__' in namespace)
        )
        return signature.replace(parameters=list(signature.parameters.values())[1:])


def _profile(cls: Any) -> HeadProfile:
    order = cls.__mro__
    index = next(i for i, base in enumerate(order) if 'postproc_kind' in vars(base))
    ahead, behind = order[:index], order[index + 1 : -2]
    kind, stock = order[index].postproc_kind, stock_bases(behind)
    families = [family for family in stock.values() if issubclass(family, kind)]
    preferred = [
        family
        for family in families
        if family is not kind and (family.replaces or family.takes_precedence)
    ]
    family = [*preferred, *families, kind][0]
    problem = refusal(behind) or _wrong_mixin(order, stock, kind)
    problem = problem or _bypassed_override(cls.__name__, family, ahead, behind)
    if problem is not None:
        raise TypeError(f'{cls.__name__}: {problem}')

    if cls.postproc_activation is not None:
        key = f'{cls.__name__}.postproc_activation'
        values.choice(key, cls.postproc_activation, ('sigmoid', 'softmax', 'none'))
    defaults: dict[str, object] = {}
    for base in reversed(order):
        defaults.update(vars(base).get('postproc_defaults', {}))
    values.known_keys(f'{cls.__name__}.postproc_defaults', defaults, _DEFAULT_KEYS)

    traits = {'has_fields': not MMDET2, 'has_tta_cfg': MMDET2, **family.traits}
    traits['drops_empty_boxes'] = 'min_bbox_size' not in family.unread_keys
    traits['shares_cfg'] = any(hook in vars(base) for base in ahead for hook in HOOKS)
    has_custom_decoding = cls.postproc_decode is not Declarations.postproc_decode
    if has_custom_decoding or any(
        name in vars(base) for base in ahead for name in _MAY_CHANGE_OUTPUTS
    ):
        traits['has_factor'] = None
    return HeadProfile(order[index], family, traits, defaults, ahead)


def _wrong_mixin(
    order: tuple[type, ...], stock: Mapping[type, type[Family]], kind: type[Family]
) -> str | None:
    if sum('postproc_kind' in vars(base) for base in order) > 1:
        return 'it has two mixins of mmdet_postproc, but a head takes only one'
    if stock:
        base, family = next(iter(stock.items()))
        if not issubclass(family, kind):
            return f'{base.__name__} takes {family.mixin}'
    return None


def _bypassed_override(
    name: str, family: type[Family], ahead: tuple[type, ...], behind: tuple[type, ...]
) -> str | None:
    """Describe an overriding method that the plugin would never call, if there is one."""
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
            if not (issubclass(family, stock[base]) and stock[base].replaces_hook(base, hook)):
                return (
                    f'mmdet_postproc does not serve {base.__name__}: it defines a {hook} '
                    'that this release does not know. Move that method into a subclass'
                )
    for base in ahead:
        if bypassed := [method for method in family.bypasses if method in vars(base)]:
            return (
                f'{base.__name__}.{bypassed[0]} would never run, because the plugin does that work '
                'itself. Override an enclosing hook and call super(), or register a suppression'
            )
    return None
