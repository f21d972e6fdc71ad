"""The processes that ``torchrun`` started."""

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
_PATIENCE = datetime.timedelta(days=7)


class Ranks(NamedTuple):
    rank: int
    size: int
    device: torch.device

    def wait(self) -> None:
        if self.size > 1:
            distributed.barrier()


@contextlib.contextmanager
def launched(launcher: str) -> Iterator[Ranks]:
    """The ranks exchange no tensors, so gloo serves on any device."""
    if launcher == 'none':
        if int(os.environ.get('WORLD_SIZE', 1)) > 1:
            raise OptionError('every rank would do all the work: add --launcher pytorch')
        yield Ranks(0, 1, _take_device(0))
        return
    if launcher != 'pytorch':
        raise OptionError(f'launcher={launcher!r} is not allowed: choose from none, pytorch')
    if 'LOCAL_RANK' not in os.environ:
        raise OptionError('--launcher pytorch needs torchrun: torchrun -m mmdet_postproc ...')
    device = _take_device(int(os.environ['LOCAL_RANK']))
    distributed.init_process_group('gloo', timeout=_PATIENCE)
    try:
        yield Ranks(distributed.get_rank(), distributed.get_world_size(), device)
    finally:
        distributed.destroy_process_group()


def _take_device(local_rank: int) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device('cpu')
    device = torch.device('cuda', local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device
