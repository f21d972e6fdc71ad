"""Fast, configurable post-processing for mmdetection.

Importing this registers the mixins and a twin ``PostProcX`` of each served head ``X``, as soon as
mmdet's own models are imported. Without mmdet, ``ops`` and the ``ensemble`` command still work.
"""

from __future__ import annotations

import importlib
from typing import Any

from . import ops
from .core.registry import register_fusion, register_suppression
from .errors import InputError, OptionError
from .import_hook import import_after

__version__ = '0.1.0'
__all__ = ['InputError', 'OptionError', 'ops', 'register_fusion', 'register_suppression']

# A head inside mmdet's tree asks for these while mmdet is half imported, and has no twins yet.
_HOMES = {
    'Picks': 'family',
    'PostProcMixin': 'dense.mixin',
    'PostProcQueryMixin': 'query.mixin',
    'PostProcRoIMixin': 'roi.mixin',
}


def __getattr__(name: str) -> Any:
    """The mixins and the twins, also for ``type='mmdet_postproc.PostProcFCOSHead'`` in a config."""
    if name in _HOMES or name.startswith('PostProc'):
        try:
            home = importlib.import_module(f'.heads.{_HOMES.get(name, "twins")}', __name__)
        except ImportError as error:
            raise ImportError(f'{name} needs mmdet, which cannot be imported: {error}') from error
        if hasattr(home, name):
            return getattr(home, name)
    raise AttributeError(f'module {__name__!r} has no attribute {name!r}')


# mmdet takes seconds to import, which users of `ops` and of most commands need not wait for.
# `mmdet.models` may be importing us, for a head in its tree. It has all its heads and detectors
# once it has imported `seg_heads`.
import_after('mmdet.models', f'{__name__}.stack')
import_after('mmdet.models.seg_heads', f'{__name__}.heads.install')
import_after('mmdeploy.core', f'{__name__}.heads.tracing.rewriter')
