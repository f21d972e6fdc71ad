"""Digests of everything that a store's content depends on."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

import mmdet
import torch

from ... import runtime
from ...core.options import Options
from ...core.options.parse import CFG_KEYS
from ..literal import literal
from ..score.trials import selects_by_fusion


def source_of(config: Any, detector: Any, split: runtime.Split, options: Options) -> dict[str, str]:
    model = runtime.plain(config)['model']
    model.pop('train_cfg', None)
    # The head's own code may read keys that the plugin does not know.
    others = {k: v for k, v in (model.pop('test_cfg', None) or {}).items() if k not in CFG_KEYS}
    fusion = options.stages.fusion[:2] if selects_by_fusion(options) else None
    return {
        'checkpoint': _digest(_weights(detector)),
        'model config': _digest([model]),
        'data set': _digest(_data(split)),
        'selection setting': _digest([tuple(options.selection), fusion, others]),
        'version of mmdet or torch': _digest([mmdet.__version__, str(torch.__version__)]),
    }


def _weights(detector: Any) -> Iterator[Any]:
    for name, values in detector.state_dict().items():
        yield name
        yield values.double().numpy().tobytes()


def _data(split: runtime.Split) -> Iterator[Any]:
    yield split.recipe, split.class_names
    for path, truth, coco_id in split.samples:
        # Reading every image to hash it would cost as much as a good part of the network's pass.
        status = os.stat(path) if os.path.exists(path) else None
        yield path, coco_id, status and (status.st_size, status.st_mtime_ns)
        yield from (array.tobytes() for array in truth)


def _digest(parts: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        content = part if isinstance(part, bytes) else literal(_sorted(part)).encode()
        digest.update(b'%d:%b' % (len(content), content))
    return digest.hexdigest()


def _sorted(value: Any) -> Any:
    """The order of a config's keys depends on how its files were merged."""
    if isinstance(value, dict):
        return {key: _sorted(value[key]) for key in sorted(value, key=str)}
    return [_sorted(item) for item in value] if isinstance(value, (list, tuple)) else value
