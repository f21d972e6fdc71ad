"""Fast, configurable post-processing for mmdetection's dense heads.

Importing this registers ``PostProcMixin`` and a twin ``PostProcX`` of each served head ``X``.
Without mmdet, ``ops`` and the ``ensemble`` command still work.
"""

from __future__ import annotations

from typing import Any

from . import mmcv_methods, ops
from .core.registry import register_fusion, register_suppression
from .errors import InputError, OptionError

__version__ = '0.1.0'
__all__ = ['InputError', 'OptionError', 'ops', 'register_fusion', 'register_suppression']

mmcv_methods.register()

try:
    import mmdet.models  # noqa: F401
except ImportError as error:
    _why_no_heads = str(error)

    def __getattr__(name: str) -> Any:
        if name.startswith('PostProc'):
            raise ImportError(f'{name} needs mmdet, which cannot be imported: {_why_no_heads}')
        raise AttributeError(f'module {__name__!r} has no attribute {name!r}')

else:
    from .heads import EXPORTS

    # Here, so that `type='mmdet_postproc.PostProcFCOSHead'` works without custom_imports.
    globals().update(EXPORTS)
    __all__ += list(EXPORTS)
