"""Which exporters, and which of mmdeploy's backends, can take the graph form."""

from __future__ import annotations

from typing import Any

import torch
import torch.onnx.symbolic_helper

from ...core.tensor_ops.control import is_onnx

#: mmdeploy's names for the runtimes that the graph form runs in.
BACKENDS = ('onnxruntime', 'openvino')


def deploy_obstacles() -> list[str]:
    """For one of ``BACKENDS``, ``rewriter`` stands in for this function and the next."""
    return [f'this backend of mmdeploy (options are carried for {" and ".join(BACKENDS)})']


def replaced_coders() -> dict[str, Any]:
    """mmdet's own box coders by name, where mmdeploy has put in some that take only batches."""
    return {}


def obstacles(exporter: str) -> list[str]:
    if exporter == 'mmdeploy':
        return deploy_obstacles()
    if exporter == 'trace' and not torch.jit.is_tracing():
        return ['torch.export (trace with torch.jit.trace, or export to ONNX with dynamo=False)']
    # torch 1.11 keeps the opset here, and its default is 9.
    opset = vars(torch.onnx.symbolic_helper).get('_export_onnx_opset_version', 11)
    return ['an opset below 11'] * (is_onnx() and opset < 11)
