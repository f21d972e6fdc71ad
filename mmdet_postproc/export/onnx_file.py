"""Converting a module to an ONNX model, and opening one in ONNX Runtime."""

from __future__ import annotations

import importlib.util
import inspect
import io
from typing import TYPE_CHECKING, Mapping

import torch

from ..errors import InputError

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

#: Deformable attention needs 16, which torch 1.11 does not have.
OPSET = 16 if int(torch.__version__.partition('.')[0]) >= 2 else 13
OUTPUTS = ('dets', 'labels')


def require_libraries() -> None:
    for name in ('onnx', 'onnxruntime'):
        if importlib.util.find_spec(name) is None:
            raise InputError(f"{name} is missing: pip install 'mmdet-postproc[export]'")


def to_onnx(
    module: torch.nn.Module,
    examples: Mapping[str, torch.Tensor],
    axes: Mapping[str, Mapping[int, str]],
    opset: int = OPSET,
) -> bytes:
    """Trace ``module``. ``examples`` are its inputs by name, and ``axes`` the dynamic axes."""
    # Only the TorchScript exporter supports the loops. Later releases of torch default to another.
    takes_dynamo = 'dynamo' in inspect.signature(torch.onnx.export).parameters
    file = io.BytesIO()
    with torch.no_grad():
        torch.onnx.export(
            module.eval(),
            tuple(examples.values()),
            file,
            input_names=list(examples),
            output_names=list(OUTPUTS),
            dynamic_axes={name: dict(dynamic) for name, dynamic in axes.items()},
            opset_version=opset,
            **(dict(dynamo=False) if takes_dynamo else {}),
        )
    return file.getvalue()


def finalised(model: bytes, metadata: Mapping[str, str]) -> bytes:
    """Add the metadata and output shapes. Raises if the graph has non-standard operators."""
    import onnx

    parsed = onnx.load_from_string(model)
    custom_ops = sorted({node.op_type for node in parsed.graph.node if node.domain})
    if custom_ops:
        raise InputError(f'the network needs {", ".join(custom_ops)}, which standard ONNX lacks')
    batch = parsed.graph.input[0].type.tensor_type.shape.dim[0]
    for output in parsed.graph.output:  # the exporter loses these in the loop over the images
        dims = output.type.tensor_type.shape.dim
        dims[0].CopyFrom(batch)
        for dim in dims[2:]:
            dim.dim_value = 5
    onnx.helper.set_model_props(parsed, dict(metadata))
    onnx.checker.check_model(parsed)
    return parsed.SerializeToString()


def session(model: bytes) -> InferenceSession:
    """ONNX Runtime on the CPU, with as many threads as torch has."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    return onnxruntime.InferenceSession(model, options, providers=['CPUExecutionProvider'])
