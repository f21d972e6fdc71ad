"""Distributed runs under ``torchrun``."""

from __future__ import annotations

import contextlib
import datetime
import os
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import distributed

from ..errors import OptionError

# After a resumed run one rank may have nothing left to do while another has hours.
_BARRIER_TIMEOUT = datetime.timedelta(days=7)


class Ranks(NamedTuple):
    """This process's rank and device, and the world size."""

    rank: int
    size: int
    device: torch.device

    def wait(self) -> None:
        """A barrier across all ranks."""
        if self.size > 1:
            distributed.barrier()


@contextlib.contextmanager
def launched(launcher: str) -> Iterator[Ranks]:
    """Set up the process group. The ranks exchange no tensors, so gloo works on any device."""
    if launcher == 'none':
        if int(os.environ.get('WORLD_SIZE', 1)) > 1:
            raise OptionError('every rank would do all the work: add --launcher pytorch')
        yield Ranks(0, 1, _select_device(0))
        return
    if launcher != 'pytorch':
        raise OptionError(f'launcher={launcher!r} is not allowed: choose from none, pytorch')
    if 'LOCAL_RANK' not in os.environ:
        raise OptionError('--launcher pytorch needs torchrun: torchrun -m mmdet_postproc ...')
    device = _select_device(int(os.environ['LOCAL_RANK']))
    distributed.init_process_group('gloo', timeout=_BARRIER_TIMEOUT)
    try:
        yield Ranks(distributed.get_rank(), distributed.get_world_size(), device)
    finally:
        distributed.destroy_process_group()


def _select_device(local_rank: int) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device('cpu')
    device = torch.device('cuda', local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device
