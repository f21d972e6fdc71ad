"""Make in-place writes to views, such as ``boxes[:, 0::2].clamp_()``, exportable.

mmdet's coders clip boxes this way, and custom coders copy them. torch's ONNX exporter silently
drops such a write, or crashes on it inside a loop.
"""

from __future__ import annotations

import torch

_VIEWS = ('aten::slice', 'aten::select')
_SCRIPT = """
def indices(base):
    return torch.arange(base.numel()).view_as(base)

def put(base, indices, values):
    values = values.type_as(base).expand_as(indices).reshape(-1)
    return base.reshape(-1).scatter(0, indices.reshape(-1), values).view_as(base)

def fill(view, value: number):
    return torch.zeros_like(view) + value
"""


def remove_writes_to_views(graph: torch.Graph) -> None:
    """Replace each in-place write to a view with a scatter into a copy of the base tensor."""
    script = torch.jit.CompilationUnit(_SCRIPT)
    for node in list(graph.nodes()):
        kind, inputs = node.kind(), list(node.inputs())
        if not kind.endswith('_') or kind.endswith('__') or inputs[0].node().kind() not in _VIEWS:
            continue
        views = [inputs[0].node()]
        while (base := views[0].inputsAt(0)).node().kind() in _VIEWS:
            views.insert(0, base.node())
        indices = _call(script.indices, [base], graph, node)
        for view in views:
            indices = _add(view.kind(), [indices, *list(view.inputs())[1:]], graph, node)
        if kind not in ('aten::copy_', 'aten::fill_'):
            values = _add(kind[:-1], inputs, graph, node)
        elif inputs[1].type().kind() == 'TensorType':
            values = inputs[1]
        else:
            values = _call(script.fill, inputs, graph, node)
        base.replaceAllUsesAfterNodeWith(
            node, _call(script.put, [base, indices, values], graph, node)
        )
        node.output().replaceAllUsesWith(values)
        node.destroy()


def _add(
    kind: str, inputs: list[torch.Value], graph: torch.Graph, before: torch.Node
) -> torch.Value:
    return graph.create(kind, inputs).insertBefore(before).output()


def _call(
    function: torch.jit.ScriptFunction,
    inputs: list[torch.Value],
    graph: torch.Graph,
    before: torch.Node,
) -> torch.Value:
    """Copy a scripted function's nodes into the graph."""
    source = function.graph
    values = {value.unique(): argument for value, argument in zip(source.inputs(), inputs)}
    for node in source.nodes():
        clone = graph.createClone(node, lambda value: values[value.unique()]).insertBefore(before)
        values[node.output().unique()] = clone.output()
    return values[next(source.outputs()).unique()]
