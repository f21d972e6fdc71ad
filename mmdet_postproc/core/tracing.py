"""Whether torch is recording a graph, which would hold a kernel's result as a constant."""

from __future__ import annotations

import functools
import sys
from typing import Callable, TypeVar, cast

from ..errors import InputError

F = TypeVar('F', bound=Callable[..., object])


def is_tracing() -> bool:
    """True under ``torch.jit.trace``, ``torch.onnx.export`` and ``torch.export``."""
    torch = sys.modules.get('torch')
    if torch is None:
        return False
    is_exporting = getattr(sys.modules.get('torch.compiler'), 'is_exporting', bool)
    return torch.jit.is_tracing() or is_exporting()


def outside_graphs(function: F) -> F:
    """Make a function raise when traced, and run eagerly under ``torch.compile``.

    This does not import torch.
    """

    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        if is_tracing():
            raise InputError(
                f'{function.__name__} cannot be traced or exported: the graph would hold the boxes '
                'of this one call as constants. Call it on the outputs of the traced model'
            )
        # `is_compiling()` would miss a case: after a graph break this frame runs eagerly, and
        # dynamo still compiles the functions that it calls.
        if 'torch._dynamo' in sys.modules:
            return _without_dynamo(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return cast(F, call)


@functools.lru_cache(maxsize=None)
def _without_dynamo(function: Callable[..., object]) -> Callable[..., object]:
    return sys.modules['torch._dynamo'].disable(function)
