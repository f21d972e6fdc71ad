"""For devices that lack an operation, as older MPS lacks bit casts and 64-bit sorting."""

from __future__ import annotations

import logging
from typing import Callable, TypeVar

import torch

T = TypeVar('T')
_warned: set[str] = set()


def or_on_host(device: torch.device, fast: Callable[[], T], plain: Callable[[], T]) -> T:
    """The result of ``fast``; or if the device refuses it, of ``plain``, which only copies."""
    try:
        return fast()
    except (RuntimeError, TypeError) as error:
        if device.type == 'cuda':  # it lacks nothing, so this is a real fault
            raise
        if device.type not in _warned:
            _warned.add(device.type)
            logging.getLogger('mmdet_postproc').warning(
                f'The device {device} refused an operation ({error}), so post-processing copies '
                'more and is slower. The results are the same. This is logged once.'
            )
    return plain()
