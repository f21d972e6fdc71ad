"""How kernels are compiled and cached.

This file and ``simd`` use numba's internals, so ``setup.cfg`` pins the tested versions.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
from pathlib import Path
from typing import Any, Callable, NoReturn

import numba
from numba.core.caching import FunctionCache

from ...errors import OptionError

# numba checks only a kernel's own file for changes, not the files of the functions that it
# calls. A digest of them all in the cache's file names keeps stale machine code from loading.
_SOURCES = b''.join(path.read_bytes() for path in sorted(Path(__file__).parent.glob('*.py')))
_DIGEST = hashlib.sha256(_SOURCES + repr(numba.config.BOUNDSCHECK).encode()).hexdigest()[:10]
_OPTIONS: dict[str, object] = dict(error_model='numpy', no_cfunc_wrapper=True)


class _OptionalCache(FunctionCache):
    """numba's cache, except that a damaged file or a full disk only costs a compilation."""

    def load_overload(self, sig: object, target_context: object) -> object:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # unpickling a damaged file can raise anything
            with contextlib.suppress(OSError):
                self.flush()  # saving reads the index first
            return None

    def save_overload(self, sig: object, data: object) -> None:
        try:
            super().save_overload(sig, data)
        except Exception as error:
            _log_unsaved_once(self.cache_path, str(getattr(error, 'strerror', error)))


@functools.lru_cache(maxsize=None)
def _log_unsaved_once(folder: str, reason: str) -> None:
    logging.getLogger('mmdet_postproc').warning(
        f'Cannot cache the compiled kernels in {folder} ({reason}), so each process compiles them. '
        'NUMBA_CACHE_DIR can name another folder.'
    )


def _raise_jit_disabled(*args: object) -> NoReturn:
    raise OptionError(
        'NUMBA_DISABLE_JIT is set, but the kernels of mmdet_postproc use vector instructions and '
        'only run compiled: unset it'
    )


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls, on first use, and cache it on disk.

    Call each kernel with one set of argument types only. Two processes that compile different
    signatures at the same moment can overwrite each other's entry in numba's cache.
    """
    if numba.config.DISABLE_JIT:
        return _raise_jit_disabled
    function.__qualname__ += f'_{_DIGEST}'
    compiled = numba.njit(nogil=True, **_OPTIONS)(function)
    # Where neither the install nor the home folder is writable, each process compiles again.
    with contextlib.suppress(RuntimeError):
        compiled._cache = _OptionalCache(function)
    return compiled


#: A function that only kernels may call. With ``register_jitable`` it would be compiled again for
#: each kind of caller.
helper: Callable[..., Any] = numba.njit(no_cpython_wrapper=True, **_OPTIONS)

#: A helper that allocates nothing. It skips reference counting, which would dominate short calls.
leaf: Callable[..., Any] = numba.njit(no_cpython_wrapper=True, _nrt=False, **_OPTIONS)
