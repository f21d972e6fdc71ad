"""A head's own ``postproc_decode``, recorded for any number of candidates and any image size."""

from __future__ import annotations

import warnings
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Iterator, Sequence
from unittest import mock

import torch
from torch import Tensor

from ...core.tensor_ops.control import as_in_inference
from ...errors import OptionError
from ..family import Picks
from . import backends
from .in_place import remove_writes_to_views


def recorded_decoding(head: Any, example: Picks) -> Callable[..., Sequence[Tensor]]:
    """From priors, preds, levels and (height, width) to the boxes and maybe the factors.

    Call it with the tracer paused. It is tried on other candidates than it was recorded on.
    """
    name = f'{type(head).__name__}.postproc_decode'

    def decode(priors: Tensor, preds: Tensor, levels: Tensor, size: Tensor) -> tuple[Tensor, ...]:
        shape = torch.cat((size, torch.tensor(example.img_shape[2:]).float()))
        picks = Picks(priors.clone(), preds.clone(), levels, example.level_strides, shape)
        decoded = head.postproc_decode(picks)
        parts: Any = decoded if isinstance(decoded, tuple) else (decoded,)
        return tuple(getattr(part, 'tensor', part).float() for part in parts)

    size = torch.tensor(example.img_shape[:2]).float()
    first = (*(column[:3] for column in example[:3]), size)
    second = (*(column.flip(0) for column in example[:3]), (size * 0.3).ceil())
    try:
        with _ready_to_record(head):
            recorded = torch.jit.trace(decode, first, check_trace=False)
            for node in recorded.graph.findAllNodes('prim::Constant'):
                if isinstance(value := node.output().toIValue(), Tensor):
                    node.t_('value', value.detach())  # it stays so when the weights learn again
            remove_writes_to_views(recorded.graph)
            expected = decode(*second)
            torch.testing.assert_close(recorded(*second), expected, equal_nan=True)
    except (AssertionError, RuntimeError, TypeError, IndexError) as error:
        raise OptionError(
            f'{name} cannot be exported: a recording of it does not follow other inputs. Use only '
            'torch operations, and turn no tensor, count or side of img_shape into a Python '
            f'number ({str(error).strip().splitlines()[-1]})'
        ) from error
    if expected[0].shape[1:] != (4,):
        raise OptionError(f'{name} cannot be exported: the graph takes upright boxes of 4 numbers')
    return recorded


@contextmanager
def _ready_to_record(head: Any) -> Iterator[None]:
    with as_in_inference(), warnings.catch_warnings(), ExitStack() as stack:
        warnings.simplefilter('ignore', torch.jit.TracerWarning)  # the second try tells more
        for name, original in backends.replaced_coders().items():
            stack.enter_context(mock.patch(name, original))
        for weight in head.parameters():  # one that learns cannot be a constant of the graph
            stack.callback(weight.requires_grad_, weight.requires_grad)
            weight.requires_grad_(False)
        stack.enter_context(torch.jit.optimized_execution(False))
        yield
