"""Puts the plugin in the one place among a head's bases where it gives right results.

That place is behind the user's classes, so that their overrides run and their ``super()`` calls
reach the plugin, and ahead of mmdet's, so that no stock head bypasses it. Python's own order gives
neither for every way of listing the bases, so this metaclass sets the order. It also adds the
layer that says how the stock head scores and decodes.
"""

from __future__ import annotations

import inspect
from abc import ABCMeta
from typing import Any, Callable, TypeVar

from mmdet.models.dense_heads.base_dense_head import BaseDenseHead

from .catalog import is_stock, refusal

C = TypeVar('C', bound=type)

#: The methods between the network's outputs and the detections, on either mmdet version.
HOOKS = (
    'predict_by_feat',
    '_predict_by_feat_single',
    'get_bboxes',
    '_get_bboxes_single',
    '_bbox_post_process',
)
#: Stock methods whose work the plugin does by other means, so an override would never run.
_BYPASSED = {'PAAHead': 'score_voting', 'YOLOXHead': '_bboxes_nms'}

_layers: dict[str, type] = {}


def layer_for(stock_name: str) -> Callable[[C], C]:
    """Make a class the layer of a stock head and its subclasses, in place of any earlier one."""

    def register(layer: C) -> C:
        _layers[stock_name] = layer
        return layer

    return register


def is_plugin(cls: type) -> bool:
    return cls.__module__.startswith(f'{__package__}.')


def users_classes(cls: type) -> list[type]:
    """The classes ahead of mmdet's in the order of ``cls`` that are not the plugin's."""
    ahead = cls.__mro__[: next(i for i, base in enumerate(cls.__mro__) if is_stock(base))]
    return [base for base in ahead if not is_plugin(base)]


class HeadMeta(ABCMeta):
    def mro(cls) -> list[type]:
        plain = super().mro()
        stock = [base for base in plain if is_stock(base)]
        cut = plain.index(stock[0])
        ours = [base for base in plain[1:] if is_plugin(base) and base not in _twins(plain)]
        theirs = [base for base in plain[:cut] if base not in ours]
        behind = [base for base in plain[cut:] if base not in ours]
        theirs += [base for base in behind if isinstance(base, HeadMeta)]
        behind = [base for base in behind if base not in theirs]
        _check(cls.__name__, theirs, behind)
        layer = next((_layers[b.__name__] for b in stock if b.__name__ in _layers), None)
        if layer is not None:
            extra = [base for base in layer.__mro__ if is_plugin(base) and base not in ours]
            ours = extra + ours
        return theirs + ours + behind

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        head = super().__call__(*args, **kwargs)
        head.postproc_options()  # bad options fail now, not at the first image
        return head

    @property
    def __signature__(cls) -> inspect.Signature:
        """The head's own constructor, which ``__call__`` would otherwise hide."""
        signature = inspect.signature(inspect.getattr_static(cls, '__init__'))
        return signature.replace(parameters=list(signature.parameters.values())[1:])


def _twins(classes: list[type]) -> list[type]:
    return [base for base in classes if base.__module__ == f'{__package__}.twins']


def _check(name: str, theirs: list[type], behind: list[type]) -> None:
    stock = [base for base in behind if is_stock(base)]
    names = [base.__name__ for base in stock]
    reason = refusal(names)
    if reason is not None:
        raise TypeError(f'{name}: {reason}')
    for base in behind[: behind.index(BaseDenseHead)]:
        hooks = [hook for hook in HOOKS if hook in vars(base)]
        if hooks and not is_stock(base):
            raise TypeError(
                f'{name}: {base.__name__}.{hooks[0]} would never run. Order the bases as '
                f'class {name}({base.__name__}, {names[0]}, PostProcMixin)'
            )
        if hooks and base.__name__ not in _layers:
            raise TypeError(
                f'{name}: mmdet_postproc does not serve {base.__name__}: it has a {hooks[0]} of '
                'its own that this release does not know'
            )
    for stock_name, method in _BYPASSED.items():
        for base in theirs:
            if stock_name in names and method in vars(base):
                raise TypeError(
                    f'{name}: {base.__name__}.{method} would never run, because the plugin does '
                    'that work itself. Override _bbox_post_process, or register a suppression'
                )
