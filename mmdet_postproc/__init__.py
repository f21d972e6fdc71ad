"""Fast, configurable post-processing for mmdetection.

Importing this package registers the mixins and a twin ``PostProcX`` of each supported head ``X``,
as soon as ``mmdet.models`` is imported. ``ops`` and the ``ensemble`` command work without mmdet.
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

# A head inside mmdet's source tree imports these while mmdet is partly imported, before the twins
# can be created.
_LAZY_MODULES = {
    'Picks': 'family',
    'PostProcMixin': 'dense.mixin',
    'PostProcQueryMixin': 'query.mixin',
    'PostProcRoIMixin': 'roi.mixin',
}


def __getattr__(name: str) -> Any:
    """Import a mixin or twin lazily, also for ``type='mmdet_postproc.PostProcFCOSHead'``."""
    if name in _LAZY_MODULES or name.startswith('PostProc'):
        try:
            module = importlib.import_module(f'.heads.{_LAZY_MODULES.get(name, "twins")}', __name__)
        except ImportError as error:
            raise ImportError(f'{name} needs mmdet, which cannot be imported: {error}') from error
        if hasattr(module, name):
            return getattr(module, name)
    raise AttributeError(f'module {__name__!r} has no attribute {name!r}')


# mmdet takes seconds to import, which users of `ops` and of most commands need not wait for.
# `mmdet.models` may itself import this package, for a head in its source tree. All its heads and
# detectors are defined once it has imported `seg_heads`.
import_after('mmdet.models', f'{__name__}.stack')
import_after('mmdet.models.seg_heads', f'{__name__}.heads.install')
import_after('mmdeploy.core', f'{__name__}.heads.tracing.rewriter')
