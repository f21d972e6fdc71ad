"""mmdet's calls to a head, with their arguments by name."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

from ..stack import MMDET2
from .hooks import METAS

Meta = Mapping[str, Any]
SETTINGS = ('cfg', 'rescale', 'with_nms')
_PRIORS = ('mlvl_priors', 'mlvl_anchors', 'mlvl_points')
_LOOSE_META = ('img_shape', 'scale_factor')
#: Any other name in a hook's signature is one of the network's outputs.
_NOT_OUTPUTS = {
    METAS,
    'img_meta',
    'rcnn_test_cfg',
    'mlvl_strides',
    *SETTINGS,
    *_PRIORS,
    *_LOOSE_META,
}


class Parameters:
    """The names in a hook's signature, and its default for ``rescale``."""

    def __init__(self, names: Sequence[str], rescales: bool = False) -> None:
        self.names, self.rescales, self._known = tuple(names), rescales, frozenset(names)
        self.outputs = tuple(name for name in names if name not in _NOT_OUTPUTS)

    def bind(self, hook: str, args: tuple, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        named = dict(zip(self.names, args), **kwargs)
        # mmdet 2's hooks pass any other keyword on to the next.
        if len(named) != len(args) + len(kwargs) or not (MMDET2 or self._known.issuperset(kwargs)):
            given = f'{len(args)} arguments and {[*kwargs]}'
            raise TypeError(f'{hook} takes {", ".join(self.names)}, but got {given}')
        return named


class Call(NamedTuple):
    """A request for the detections of a batch. That for one image is a batch of one."""

    outputs: list[Any]  # as ``forward`` returns them
    metas: Sequence[Meta]
    priors: Any  # those that the caller brought, for each level
    cfg: Any
    rescale: bool
    with_nms: bool
    more: Mapping[str, Any]

    @classmethod
    def of(cls, parameters: Parameters, named: dict[str, Any]) -> Call:
        outputs, priors = [named.pop(name, None) for name in parameters.outputs], None
        if METAS in named:
            metas = named.pop(METAS)
        else:
            priors = next((named.pop(name) for name in _PRIORS if name in named), None)
            loose = {name: named.pop(name) for name in _LOOSE_META if name in named}
            metas = [named.pop('img_meta', loose)]
        cfg = named.pop('cfg', named.pop('rcnn_test_cfg', None))
        rescale, with_nms = named.pop('rescale', parameters.rescales), named.pop('with_nms', True)
        return cls(outputs, metas, priors, cfg, rescale, with_nms, named)
