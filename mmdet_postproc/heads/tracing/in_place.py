"""Makes ``boxes[:, 0::2].clamp_()`` exportable. mmdet's coders clip so, and users copy them.

torch's ONNX exporter drops such a write without a word, or crashes on it inside a loop.
"""

from __future__ import annotations

from typing import Any

import torch

_VIEWS = ('aten::slice', 'aten::select')
_SCRIPT = """
def places(whole):
    return torch.arange(whole.numel()).view_as(whole)

def put(whole, places, values):
    values = values.type_as(whole).expand_as(places).reshape(-1)
    return whole.reshape(-1).scatter(0, places.reshape(-1), values).view_as(whole)

def fill(view, value: number):
    return torch.zeros_like(view) + value
"""


def remove_writes_to_views(graph: Any) -> None:
    """In a traced graph, let each write to a part of a tensor make a new whole tensor."""
    script = torch.jit.CompilationUnit(_SCRIPT)
    for node in list(graph.nodes()):
        kind, inputs = node.kind(), list(node.inputs())
        if not kind.endswith('_') or kind.endswith('__') or inputs[0].node().kind() not in _VIEWS:
            continue
        views = [inputs[0].node()]
        while (whole := views[0].inputsAt(0)).node().kind() in _VIEWS:
            views.insert(0, whole.node())
        places = _call(script.places, [whole], graph, node)
        for view in views:
            places = _add(view.kind(), [places, *list(view.inputs())[1:]], graph, node)
        if kind not in ('aten::copy_', 'aten::fill_'):
            values = _add(kind[:-1], inputs, graph, node)
        elif inputs[1].type().kind() == 'TensorType':
            values = inputs[1]
        else:
            values = _call(script.fill, inputs, graph, node)
        whole.replaceAllUsesAfterNodeWith(
            node, _call(script.put, [whole, places, values], graph, node)
        )
        node.output().replaceAllUsesWith(values)
        node.destroy()


def _add(kind: str, inputs: list[Any], graph: Any, before: Any) -> Any:
    return graph.create(kind, inputs).insertBefore(before).output()


def _call(function: Any, inputs: list[Any], graph: Any, before: Any) -> Any:
    """Copy a scripted function's nodes into the graph."""
    own = function.graph
    values = {value.unique(): given for value, given in zip(own.inputs(), inputs)}
    for node in own.nodes():
        clone = graph.createClone(node, lambda value: values[value.unique()]).insertBefore(before)
        values[node.output().unique()] = clone.output()
    return values[next(own.outputs()).unique()]
