"""A fallback for devices that lack an operation, as older MPS lacks bit casts and int64 sorts."""

from __future__ import annotations

import logging
from typing import Callable, TypeVar

import torch

T = TypeVar('T')
_warned: set[str] = set()


def or_on_host(device: torch.device, on_device: Callable[[], T], on_host: Callable[[], T]) -> T:
    """The result of ``on_device``, or of ``on_host`` if the device lacks an operation."""
    try:
        return on_device()
    except (RuntimeError, TypeError) as error:
        if device.type == 'cuda':  # CUDA supports every operation, so this is a real error
            raise
        if device.type not in _warned:
            _warned.add(device.type)
            logging.getLogger('mmdet_postproc').warning(
                f'The device {device} refused an operation ({error}), so post-processing copies '
                'more and is slower. The results are the same. This is logged once.'
            )
    return on_host()
