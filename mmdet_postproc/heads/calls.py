"""mmdet's calls to a head, with their arguments by name."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

from ..stack import MMDET2
from .dialect import METAS
from .tensors import each_tensor

Meta = Mapping[str, Any]


class Parameters(NamedTuple):
    """The names in a hook's signature: first the network's outputs, and then the others."""

    outputs: tuple[str, ...]
    others: tuple[str, ...]

    def bind(self, hook: str, args: tuple, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        names = self.outputs + self.others
        named = dict(zip(names, args), **kwargs)
        # mmdet 2's hooks pass any other keyword on to the next.
        if len(named) != len(args) + len(kwargs) or not (MMDET2 or set(names).issuperset(kwargs)):
            raise TypeError(
                f'{hook} takes {", ".join(names)}, but got {len(args)} arguments and {[*kwargs]}'
            )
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
    def of(cls, parameters: Parameters, named: dict[str, Any], one_image: bool) -> Call:
        outputs = [named.pop(name, None) for name in parameters.outputs]
        if one_image:
            outputs = each_tensor(lambda tensor: tensor[None], outputs)
            priors = named.pop(parameters.others[0])
            loose = {key: named.pop(key) for key in ('img_shape', 'scale_factor') if key in named}
            metas = [named.pop('img_meta', loose)]
        else:
            priors, metas = None, named.pop(METAS)
        settings = named.pop('cfg', None), named.pop('rescale', False), named.pop('with_nms', True)
        return cls(outputs, metas, priors, *settings, named)
