"""Imported along with mmdeploy, so that it tells the twins what it is exporting for."""

from __future__ import annotations

from typing import Any

from mmdeploy.core import FUNCTION_REWRITER

from . import backends


def deploy_obstacles(*contexts: Any) -> list[str]:
    """mmdeploy 0.x passes its context, and 1.x is asked for it."""
    config = (contexts[0] if contexts else FUNCTION_REWRITER.get_context()).cfg
    reasons = {
        "partition_config (it cuts at marks in mmdeploy's own code)": config.get(
            'partition_config'
        ),
        "precision='fp16' (boxes need float32)": config['backend_config'].get('precision')
        == 'fp16',
        'TorchScript as the format': config.get('ir_config', {}).get('type') == 'torchscript',
    }
    return [reason for reason, is_so in reasons.items() if is_so]


def replaced_coders(*contexts: Any) -> dict[str, Any]:
    replaced = FUNCTION_REWRITER._origin_functions
    return {
        each['func_path']: each['origin_func'] for each in replaced if '.coder' in each['func_path']
    }


for _function in (deploy_obstacles, replaced_coders):
    for _backend in backends.BACKENDS:
        _name = f'{backends.__name__}.{_function.__name__}'
        FUNCTION_REWRITER.register_rewriter(_name, backend=_backend)(_function)
