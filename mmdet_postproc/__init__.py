"""Fast, configurable post-processing for mmdetection's dense heads.

Importing this registers ``PostProcMixin`` and a twin ``PostProcX`` of each served head ``X``.
Without mmdet, ``ops`` and the ``ensemble`` command still work.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from . import mmcv_methods, ops
from .core.registry import register_fusion, register_suppression
from .errors import InputError, OptionError

__version__ = '0.1.0'
__all__ = ['InputError', 'OptionError', 'ops', 'register_fusion', 'register_suppression']

mmcv_methods.register()


def __getattr__(name: str) -> Any:
    """The mixin and the twins, also for ``type='mmdet_postproc.PostProcFCOSHead'`` in a config."""
    if name.startswith('PostProc') or name == 'Picks':
        try:
            from .heads import EXPORTS
        except ImportError as error:
            raise ImportError(f'{name} needs mmdet, which cannot be imported: {error}') from error
        if name in EXPORTS:
            return EXPORTS[name]
    raise AttributeError(f'module {__name__!r} has no attribute {name!r}')


# mmdet takes seconds to import, so the command line leaves that to the commands that need it.
if Path(sys.argv[0] if sys.argv else '').stem != 'mmdet-postproc':
    try:
        import mmdet.models  # noqa: F401
    except ImportError:
        pass
    else:
        from . import heads  # noqa: F401
