"""How kernels are compiled and cached."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Any, Callable

import numba

# numba checks only a kernel's own file for changes, not the files of the functions that it
# calls. A digest of them all in the cache's file names keeps stale machine code from loading.
_SOURCES = b''.join(path.read_bytes() for path in sorted(Path(__file__).parent.glob('*.py')))
_DIGEST = hashlib.sha256(_SOURCES + repr(numba.config.BOUNDSCHECK).encode()).hexdigest()[:10]
_OPTIONS: dict[str, Any] = dict(error_model='numpy', no_cfunc_wrapper=True)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls, on first use, and cache it on disk.

    Call each kernel with one set of argument types only. Two processes that compile different
    signatures at the same moment can overwrite each other's entry in numba's cache.
    """
    function.__qualname__ += f'_{_DIGEST}'
    compiled = numba.njit(nogil=True, **_OPTIONS)(function)
    try:
        compiled.enable_caching()
    except RuntimeError:
        # Neither the install nor the home folder is writable, so each process compiles anew.
        return compiled
    return compiled


#: A function that only kernels may call. With ``register_jitable`` it would be compiled again for
#: each kind of caller.
helper: Callable[..., Any] = numba.njit(no_cpython_wrapper=True, **_OPTIONS)

#: A helper that allocates nothing. It skips reference counting, which would dominate short calls.
leaf: Callable[..., Any] = numba.njit(no_cpython_wrapper=True, _nrt=False, **_OPTIONS)
