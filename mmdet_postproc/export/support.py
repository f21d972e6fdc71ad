"""Which options a graph cannot carry. It needs neither torch nor mmdet."""

from __future__ import annotations

from ..core.options import Options


def unexportable(options: Options) -> list[str]:
    """Each setting that has no tensor form, with the reason."""
    fusion, nms, reasons = options.stages.fusion, options.stages.suppression, []
    if fusion.exponents is None:
        reasons.append(f'fusion={fusion.name!r} (a registered NumPy function)')
    if nms is not None and nms.type == 'wbf':
        reasons.append("nms.type='wbf' (it moves a cluster with every box; voting comes close)")
    elif nms is not None and nms.function is not None:
        reasons.append(f'nms.type={nms.type!r} (a function that runs outside the graph)')
    if options.extra_fields:
        reasons.append('extra_fields (the graph gives only boxes, scores and labels)')
    return reasons
