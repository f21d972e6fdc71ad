"""Where a config keeps the head that makes its detections."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..errors import InputError
from ..heads.declarations import Declarations
from ..heads.guards import how_to_serve
from ..heads.twins import twin_of

#: The keys that hold a head, from the one that has the last word, with its part of ``test_cfg``.
_PARTS = {'roi_head': ['rcnn'], 'bbox_head': [], 'rpn_head': ['rpn']}
HEAD_KEYS = tuple(_PARTS)


class Site(NamedTuple):
    """A head in a config. A tracker or a semi-supervised model nests its detector."""

    #: The keys from the top of the config to the detector, such as ``('model', 'detector')``.
    detector: tuple[str, ...]
    key: str
    type: Any
    cls: Any

    @property
    def head(self) -> tuple[str, ...]:
        return (*self.detector, self.key)

    @property
    def test_cfg(self) -> tuple[str, ...]:
        return (*self.detector, 'test_cfg', *_PARTS[self.key])

    @property
    def has_plugin(self) -> bool:
        return issubclass(self.cls, Declarations)

    def twin_type(self) -> str:
        """The type to use in place of a stock head. For any other, the error says what to do."""
        twin = twin_of(self.cls)
        if twin is None:
            name = self.cls.__name__
            raise InputError(f'the plugin does not run on {name}. {how_to_serve(self.cls)}')
        # Another project's registry finds mmdet's modules only under their scope.
        return 'mmdet.' * (self.type == f'mmdet.{self.cls.__name__}') + twin.__name__


def twin_types(sites: Sequence[Site]) -> dict[Site, str]:
    """The new type of the last head and, if that has a twin, of its RPN. None for a plugin head."""
    served = [sites[0], *(site for site in sites[1:] if twin_of(site.cls))]
    return {site: site.twin_type() for site in served if not site.has_plugin}


def at(settings: Any, keys: tuple[str, ...]) -> Any:
    return functools.reduce(operator.getitem, keys, settings)


def detectors(model: Any, keys: tuple[str, ...] = ('model',)) -> Iterator[tuple[str, ...]]:
    """The keys of a model and of each dict inside it, from the outside in."""
    if isinstance(model, Mapping):
        yield keys
        for key, part in model.items():
            if not str(key).endswith('_head') and key != 'teacher_config':
                yield from detectors(part, (*keys, key))
