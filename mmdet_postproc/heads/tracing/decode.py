"""Trace a head's ``postproc_decode`` for any number of candidates and any image size."""

from __future__ import annotations

import warnings
from contextlib import ExitStack, contextmanager
from typing import Callable, Iterator, Sequence
from unittest import mock

import torch
from torch import Tensor, nn

from ...core.tensor_ops.control import as_in_inference
from ...errors import OptionError
from ..family import Picks
from . import backends
from .in_place import remove_writes_to_views


def trace_decoding(head: nn.Module, example: Picks) -> Callable[..., Sequence[Tensor]]:
    """Return a traced function from priors, preds, levels and (height, width) to decoded boxes.

    It also returns score factors if the head decodes them. Call this with the outer tracer paused.
    The trace is verified on inputs that differ from those it was traced with.
    """
    name = f'{type(head).__name__}.postproc_decode'

    def decode(priors: Tensor, preds: Tensor, levels: Tensor, size: Tensor) -> tuple[Tensor, ...]:
        shape = torch.cat((size, torch.tensor(example.img_shape[2:]).float()))
        picks = Picks(priors.clone(), preds.clone(), levels, example.level_strides, shape)
        decoded = head.postproc_decode(picks)
        parts: tuple = decoded if isinstance(decoded, tuple) else (decoded,)
        return tuple(getattr(part, 'tensor', part).float() for part in parts)

    size = torch.tensor(example.img_shape[:2]).float()
    trace_inputs = (*(column[:3] for column in example[:3]), size)
    check_inputs = (*(column.flip(0) for column in example[:3]), (size * 0.3).ceil())
    try:
        with _tracing_context(head):
            recorded = torch.jit.trace(decode, trace_inputs, check_trace=False)
            for node in recorded.graph.findAllNodes('prim::Constant'):
                if isinstance(value := node.output().toIValue(), Tensor):
                    node.t_('value', value.detach())  # stays detached once gradients are re-enabled
            remove_writes_to_views(recorded.graph)
            expected = decode(*check_inputs)
            torch.testing.assert_close(recorded(*check_inputs), expected, equal_nan=True)
    except (AssertionError, RuntimeError, TypeError, IndexError) as error:
        raise OptionError(
            f'{name} cannot be exported: its trace does not generalize to other inputs. Use only '
            'torch operations, and do not convert tensors, counts or img_shape to Python '
            f'numbers ({str(error).strip().splitlines()[-1]})'
        ) from error
    if expected[0].shape[1:] != (4,):
        raise OptionError(f'{name} cannot be exported: the graph needs (n, 4) axis-aligned boxes')
    return recorded


@contextmanager
def _tracing_context(head: nn.Module) -> Iterator[None]:
    with as_in_inference(), warnings.catch_warnings(), ExitStack() as stack:
        warnings.simplefilter('ignore', torch.jit.TracerWarning)  # the check is more reliable
        for name, original in backends.replaced_coders().items():
            stack.enter_context(mock.patch(name, original))
        for weight in head.parameters():  # graph constants must not require gradients
            stack.callback(weight.requires_grad_, weight.requires_grad)
            weight.requires_grad_(False)
        stack.enter_context(torch.jit.optimized_execution(False))
        yield
