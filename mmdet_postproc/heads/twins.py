"""A twin ``PostProcX`` of each served stock head ``X``: that head with the mixin, and no more."""

from __future__ import annotations

import mmdet.models.dense_heads

from .adapter import PostProcMixin
from .catalog import SERVED
from .lineage import HeadMeta


def _twin(stock: type) -> type:
    doc = f'``{stock.__name__}`` with the post-processing of mmdet_postproc.'
    namespace = {'__module__': __name__, '__doc__': doc}
    return HeadMeta(f'PostProc{stock.__name__}', (stock, PostProcMixin), namespace)


_stock_heads = (getattr(mmdet.models.dense_heads, name, None) for name in SERVED)
TWINS = {twin.__name__: twin for twin in map(_twin, filter(None, _stock_heads))}
globals().update(TWINS)  # where pickle looks for them
