"""mmdet's calls to a head, with their arguments by name."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

from torch import Tensor

from ..stack import MMDET2
from .hooks import METAS

Meta = Mapping[str, Any]
SETTINGS = ('cfg', 'rescale', 'with_nms')
_PRIORS = ('mlvl_priors', 'mlvl_anchors', 'mlvl_points')
_META_ARGUMENTS = ('img_shape', 'scale_factor')
#: Any other name in a hook's signature is one of the network's outputs.
_NOT_OUTPUTS = {
    METAS,
    'img_meta',
    'rcnn_test_cfg',
    'mlvl_strides',
    *SETTINGS,
    *_PRIORS,
    *_META_ARGUMENTS,
}


class Parameters:
    """The names in a hook's signature, and its default for ``rescale``."""

    def __init__(self, names: Sequence[str], rescales: bool = False) -> None:
        self.names, self.rescales, self._known = tuple(names), rescales, frozenset(names)
        self.outputs = tuple(name for name in names if name not in _NOT_OUTPUTS)

    def bind(self, hook: str, args: tuple, kwargs: Mapping[str, object]) -> dict[str, Any]:
        named = dict(zip(self.names, args), **kwargs)
        # mmdet 2's hooks pass any other keyword on to the next.
        if len(named) != len(args) + len(kwargs) or not (MMDET2 or self._known.issuperset(kwargs)):
            received = f'{len(args)} arguments and {[*kwargs]}'
            raise TypeError(f'{hook} takes {", ".join(self.names)}, but got {received}')
        return named


class Call(NamedTuple):
    """A request to post-process a batch. A single-image call is a batch of one."""

    outputs: list[Any]  # as ``forward`` returns them
    metas: Sequence[Meta]
    priors: Sequence[Tensor] | None  # per level, if the caller passed them
    cfg: Mapping[str, Any] | None
    rescale: bool
    with_nms: bool
    extra_kwargs: Mapping[str, object]

    @classmethod
    def of(cls, parameters: Parameters, named: dict[str, Any]) -> Call:
        outputs, priors = [named.pop(name, None) for name in parameters.outputs], None
        if METAS in named:
            metas = named.pop(METAS)
        else:
            priors = next((named.pop(name) for name in _PRIORS if name in named), None)
            meta = {name: named.pop(name) for name in _META_ARGUMENTS if name in named}
            metas = [named.pop('img_meta', meta)]
        cfg = named.pop('cfg', named.pop('rcnn_test_cfg', None))
        rescale, with_nms = named.pop('rescale', parameters.rescales), named.pop('with_nms', True)
        return cls(outputs, metas, priors, cfg, rescale, with_nms, named)
