"""Loops whose length depends on the data, which a plain trace would unroll."""

from __future__ import annotations

import linecache
from contextlib import contextmanager
from typing import Callable, Iterator, Sequence
from unittest import mock

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

_LOOP = """
def loop(go, {state}, {inputs}):
    while bool(go):
        go, {state} = body({state}, {inputs})
    return {state},
"""
#: Bound at import, so that it stays correct while ``as_in_inference`` patches the original.
is_onnx = torch.onnx.is_in_onnx_export


@contextmanager
def as_in_inference() -> Iterator[None]:
    """Make mmdet skip its ONNX branches, which omit padding masks or fail to import."""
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


def repeat(step: Callable[..., tuple], state: Sequence[Tensor], inputs: tuple) -> Sequence[Tensor]:
    """A do-while loop of ``proceed, *state = step(inputs, *state)`` that a trace can record.

    The state keeps its shapes. ``inputs`` holds, in any tuples and lists, every other tensor that
    depends on the graph's inputs: one that ``step`` took from its closure would be frozen.
    """
    if not torch.jit.is_tracing():
        proceed = True
        while proceed:
            proceed, *state = step(inputs, *state)
        return state

    leaves, structure = tree_flatten(inputs)
    tensors = {position: leaf for position, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}

    def flat_step(*arguments: Tensor) -> tuple:
        by_position = {**dict(enumerate(leaves)), **dict(zip(tensors, arguments[len(state) :]))}
        return step(tree_unflatten(list(by_position.values()), structure), *arguments[: len(state)])

    with untraced():
        # The tracer would take a tensor that is passed twice for one argument.
        examples = tuple(tensor.detach() for tensor in (*state, *tensors.values()))
        body = torch.jit.trace(flat_step, examples, check_trace=False)
        loop = _scripted(body, len(state), len(tensors))
    with torch.jit.optimized_execution(False):  # it runs once
        return loop(torch.tensor(True), *state, *tensors.values())


def _scripted(body: Callable[..., tuple], state: int, inputs: int) -> Callable[..., tuple]:
    """Generate and script a loop of this arity, because TorchScript has no ``*args``."""
    # TorchScript reads a function's source through `linecache`, by its file name.
    counts = dict(state=state, inputs=inputs)
    names = {kind: ', '.join(f'{kind}{i}' for i in range(n)) for kind, n in counts.items()}
    source, file = _LOOP.format(**names), f'<loop of {state} and {inputs}>'
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    scope = dict(__name__=__name__, body=body)
    exec(compile(source, file, 'exec', dont_inherit=True), scope)
    return torch.jit.script(scope['loop'])
