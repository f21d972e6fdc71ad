"""Loops whose length depends on the data, which a plain trace would unroll."""

from __future__ import annotations

import linecache
from contextlib import contextmanager
from typing import Any, Callable, Iterator, Sequence
from unittest import mock

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

_LOOP = """
def loop(go, {state}, {given}):
    while bool(go):
        go, {state} = body({state}, {given})
    return {state},
"""
#: Bound now, so that it tells the truth where ``as_in_inference`` hides the export from mmdet.
is_onnx = torch.onnx.is_in_onnx_export


@contextmanager
def as_in_inference() -> Iterator[None]:
    """mmdet's branches for ONNX leave out padding masks, and on mmdet 3 some fail to import."""
    with mock.patch('torch.onnx.is_in_onnx_export', lambda: False):
        yield


@contextmanager
def untraced() -> Iterator[None]:
    """Pause the tracer, which lets another trace begin."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)


def repeat(step: Callable[..., tuple], state: Sequence[Tensor], given: Any) -> Sequence[Tensor]:
    """Do ``again, *state = step(given, *state)``, once and then as long as ``again`` is true.

    The state keeps its shapes. ``given`` holds, in any tuples and lists, every other tensor that
    depends on the graph's inputs: one that ``step`` took from its closure would be frozen.
    """
    if not torch.jit.is_tracing():
        again = True
        while again:
            again, *state = step(given, *state)
        return state

    leaves, structure = tree_flatten(given)
    tensors = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}

    def flat_step(*arguments: Tensor) -> tuple:
        own = {**dict(enumerate(leaves)), **dict(zip(tensors, arguments[len(state) :]))}
        return step(tree_unflatten(list(own.values()), structure), *arguments[: len(state)])

    with untraced():
        # The tracer would take a tensor that is passed twice for one argument.
        examples = tuple(tensor.detach() for tensor in (*state, *tensors.values()))
        body = torch.jit.trace(flat_step, examples, check_trace=False)
        loop = _scripted(body, len(state), len(tensors))
    with torch.jit.optimized_execution(False):  # it runs once
        return loop(torch.tensor(True), *state, *tensors.values())


def _scripted(body: Any, state: int, given: int) -> Any:
    """TorchScript has no ``*args``, and reads a function's source by the name of its file."""
    counts = dict(state=state, given=given)
    names = {kind: ', '.join(f'{kind}{i}' for i in range(n)) for kind, n in counts.items()}
    source, file = _LOOP.format(**names), f'<loop of {state} and {given}>'
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    scope = dict(__name__=__name__, body=body)
    exec(compile(source, file, 'exec', dont_inherit=True), scope)
    return torch.jit.script(scope['loop'])
