"""Whether torch is recording a graph, which would hold a kernel's result as a constant."""

from __future__ import annotations

import sys


def is_tracing() -> bool:
    """True under ``torch.jit.trace``, ``torch.onnx.export`` and ``torch.export``."""
    torch = sys.modules.get('torch')
    if torch is None:
        return False
    is_exporting = getattr(vars(torch).get('compiler'), 'is_exporting', bool)
    return torch.jit.is_tracing() or is_exporting()
