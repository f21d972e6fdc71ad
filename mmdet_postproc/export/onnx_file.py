"""Turning a module into an ONNX model, and opening one."""

from __future__ import annotations

import importlib.util
import inspect
import io
from typing import Any, Mapping

import torch

from ..errors import InputError

#: Deformable attention needs 16, which torch 1.11 does not have.
OPSET = 16 if int(torch.__version__.partition('.')[0]) >= 2 else 13
OUTPUTS = ('dets', 'labels')


def require_libraries() -> None:
    for name in ('onnx', 'onnxruntime'):
        if importlib.util.find_spec(name) is None:
            raise InputError(f"it needs {name}: install mmdet-postproc's extra 'export'")


def to_onnx(
    module: torch.nn.Module,
    examples: Mapping[str, torch.Tensor],
    axes: Mapping[str, Mapping[int, str]],
    opset: int = OPSET,
) -> bytes:
    """``examples`` are the inputs by name, and ``axes`` names the sides that may change."""
    # Only the TorchScript exporter takes the loops. Later releases of torch default to another.
    takes_dynamo = 'dynamo' in inspect.signature(torch.onnx.export).parameters
    file = io.BytesIO()
    with torch.no_grad():
        torch.onnx.export(
            module.eval(),
            tuple(examples.values()),
            file,
            input_names=list(examples),
            output_names=list(OUTPUTS),
            dynamic_axes={name: dict(own) for name, own in axes.items()},
            opset_version=opset,
            **(dict(dynamo=False) if takes_dynamo else {}),
        )
    return file.getvalue()


def finished(model: bytes, metadata: Mapping[str, str]) -> bytes:
    """With the metadata, and checked to hold standard operators only."""
    import onnx

    parsed = onnx.load_from_string(model)
    foreign = sorted({node.op_type for node in parsed.graph.node if node.domain})
    if foreign:
        raise InputError(f'the network needs {", ".join(foreign)}, which standard ONNX lacks')
    batch = parsed.graph.input[0].type.tensor_type.shape.dim[0]
    for output in parsed.graph.output:  # the exporter loses these in the loop over the images
        sides = output.type.tensor_type.shape.dim
        sides[0].CopyFrom(batch)
        for side in sides[2:]:
            side.dim_value = 5
    onnx.helper.set_model_props(parsed, dict(metadata))
    onnx.checker.check_model(parsed)
    return parsed.SerializeToString()


def session(model: bytes) -> Any:
    """ONNX Runtime on the CPU, with as many threads as torch has."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    return onnxruntime.InferenceSession(model, options, providers=['CPUExecutionProvider'])
