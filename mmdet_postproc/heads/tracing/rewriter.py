"""mmdeploy rewrites of the functions in ``backends``. Imported only along with mmdeploy."""

from __future__ import annotations

from typing import Any, Callable

from mmdeploy.core import FUNCTION_REWRITER
from torch import Tensor

from . import backends


def deploy_obstacles(*contexts: Any) -> list[str]:
    """List unsupported deploy settings. mmdeploy 0.x passes a context, and 1.x has a getter."""
    config = (contexts[0] if contexts else FUNCTION_REWRITER.get_context()).cfg
    reasons = []
    if config.get('partition_config'):
        reasons.append("partition_config (it splits at marks in mmdeploy's own code)")
    if config['backend_config'].get('precision') == 'fp16':
        reasons.append("precision='fp16' (boxes need float32)")
    if config.get('ir_config', {}).get('type') == 'torchscript':
        reasons.append('TorchScript as the format')
    return reasons


def replaced_coders(*contexts: object) -> dict[str, Callable[..., Tensor]]:
    replaced = FUNCTION_REWRITER._origin_functions
    return {
        entry['func_path']: entry['origin_func']
        for entry in replaced
        if '.coder' in entry['func_path']
    }


for _function in (deploy_obstacles, replaced_coders):
    for _backend in backends.BACKENDS:
        _name = f'{backends.__name__}.{_function.__name__}'
        FUNCTION_REWRITER.register_rewriter(_name, backend=_backend)(_function)
