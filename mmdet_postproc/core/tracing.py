"""Whether torch is recording a graph, which would hold a kernel's result as a constant."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable, TypeVar, cast

from ..errors import InputError

F = TypeVar('F', bound=Callable[..., Any])


def is_tracing() -> bool:
    """True under ``torch.jit.trace``, ``torch.onnx.export`` and ``torch.export``."""
    torch = sys.modules.get('torch')
    if torch is None:
        return False
    is_exporting = getattr(sys.modules.get('torch.compiler'), 'is_exporting', bool)
    return torch.jit.is_tracing() or is_exporting()


def outside_graphs(function: F) -> F:
    """Make a function that calls kernels refuse a trace, and run as it is under ``torch.compile``.

    This does not import torch.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            raise InputError(
                f'{function.__name__} cannot be traced or exported: the graph would hold the boxes '
                'of this one call as constants. Call it on the outputs of the traced model'
            )
        dynamo = sys.modules.get('torch._dynamo')
        if dynamo is not None and dynamo.is_compiling():
            return dynamo.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return cast(F, call)
