"""Tracing, export and compilation. A tracer would freeze a host kernel's result into constants."""

from __future__ import annotations

import functools
from typing import Any, Callable, TypeVar, cast

import torch
import torch.onnx

from ..core.options import Options
from ..errors import OptionError

F = TypeVar('F', bound=Callable[..., Any])

_compiler = getattr(torch, 'compiler', None)
_is_exporting: Callable[[], bool] = getattr(_compiler, 'is_exporting', bool)


def is_tracing() -> bool:
    return torch.jit.is_tracing() or torch.onnx.is_in_onnx_export() or _is_exporting()


def require_stock(options: Options, hard_nms_only: bool) -> None:
    """Refuse options that mmdet's own code, which an export runs, would leave out.

    mmdeploy and ``onnx_export`` emit per-class hard NMS whatever the config says.
    """
    lost, nms = list(options.beyond_stock), options.stages.suppression
    if hard_nms_only and nms is not None:
        differs = {
            'nms.type': nms.type == 'soft_nms',
            'nms.class_agnostic': nms.class_agnostic,
            'nms.offset': nms.params.get('offset'),
        }
        lost += [key for key, is_so in differs.items() if is_so]
    if lost:
        raise OptionError(
            f'this head cannot be traced or exported with {", ".join(lost)} in test_cfg: the '
            'exported graph would leave that out. Remove it, or export the network alone and '
            'post-process its outputs with mmdet_postproc'
        )


def not_compiled(method: F) -> F:
    """Keep ``torch.compile`` out of a method and all that it calls."""
    if not hasattr(torch, 'compile'):
        return method
    from torch._dynamo import disable

    return cast(F, functools.wraps(method)(disable(method)))
