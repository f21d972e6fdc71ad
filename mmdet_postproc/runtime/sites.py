"""Locating the heads and their ``test_cfg`` in a config."""

from __future__ import annotations

import builtins
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..errors import InputError
from ..heads.declarations import Declarations
from ..heads.guards import how_to_enable
from ..heads.twins import twin_of

#: The config keys that hold a head, last stage first, and each head's section of ``test_cfg``.
_TEST_CFG_KEYS = {'roi_head': ['rcnn'], 'bbox_head': [], 'rpn_head': ['rpn']}
HEAD_KEYS = tuple(_TEST_CFG_KEYS)


class Site(NamedTuple):
    """A head's location in a config. A tracker or a semi-supervised model nests its detector."""

    #: The keys from the top of the config to the detector, such as ``('model', 'detector')``.
    detector: tuple[str, ...]
    key: str
    #: As the config gives it: a name, or the class in a pure-Python config.
    type: object
    cls: builtins.type

    @property
    def head(self) -> tuple[str, ...]:
        return (*self.detector, self.key)

    @property
    def test_cfg(self) -> tuple[str, ...]:
        return (*self.detector, 'test_cfg', *_TEST_CFG_KEYS[self.key])

    @property
    def has_plugin(self) -> bool:
        return issubclass(self.cls, Declarations)

    def twin_type(self) -> str:
        """The config ``type`` of a stock head's twin. Raises if the head has no twin."""
        twin = twin_of(self.cls)
        if twin is None:
            name = self.cls.__name__
            raise InputError(f'the plugin does not run on {name}. {how_to_enable(self.cls)}')
        # Another project's registry finds mmdet's modules only under their scope.
        is_scoped = self.type == f'mmdet.{self.cls.__name__}'
        return f'mmdet.{twin.__name__}' if is_scoped else twin.__name__


def twin_types(sites: Sequence[Site]) -> dict[Site, str]:
    """The twin type of the final head, and of its RPN if it has one. Plugin heads are omitted."""
    replaceable = [sites[0], *(site for site in sites[1:] if twin_of(site.cls))]
    return {site: site.twin_type() for site in replaceable if not site.has_plugin}


def at(settings: Any, keys: tuple[str, ...]) -> Any:
    """The value at a path of keys in nested dicts."""
    return functools.reduce(operator.getitem, keys, settings)


def detectors(model: object, keys: tuple[str, ...] = ('model',)) -> Iterator[tuple[str, ...]]:
    """The key paths of a model and of each nested dict that may be a detector, outermost first."""
    if isinstance(model, Mapping):
        yield keys
        for key, part in model.items():
            if not str(key).endswith('_head') and key != 'teacher_config':
                yield from detectors(part, (*keys, key))
