"""Which exporters, and which of mmdeploy's backends, support the plugin's graph."""

from __future__ import annotations

from typing import Callable

import torch
import torch.onnx.symbolic_helper
from torch import Tensor

from ...core.tensor_ops.control import is_onnx

#: mmdeploy's names for the runtimes that can run the plugin's graph.
BACKENDS = ('onnxruntime', 'openvino')


def deploy_obstacles() -> list[str]:
    """Report an unsupported backend. For ``BACKENDS``, ``rewriter`` replaces this and the next."""
    return [f'this backend of mmdeploy (options are supported for {" and ".join(BACKENDS)})']


def replaced_coders() -> dict[str, Callable[..., Tensor]]:
    """Return, by name, mmdet's box coder functions that mmdeploy replaced with batched ones."""
    return {}


def obstacles(exporter: str) -> list[str]:
    """List the exporter's settings that the plugin's graph does not support."""
    if exporter == 'mmdeploy':
        return deploy_obstacles()
    if exporter == 'trace' and not torch.jit.is_tracing():
        return ['torch.export (trace with torch.jit.trace, or export to ONNX with dynamo=False)']
    # torch 1.11 keeps the opset here, and its default is 9.
    opset = vars(torch.onnx.symbolic_helper).get('_export_onnx_opset_version', 11)
    return ['an opset below 11'] if is_onnx() and opset < 11 else []
