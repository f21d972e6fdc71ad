"""Digests of everything that a store's content depends on."""

from __future__ import annotations

import copy
import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import mmdet
import numpy as np
import torch

from ... import runtime
from ...core.options import CFG_KEYS, Options
from ...runtime.sites import at
from ..literal import literal
from ..score.trials import selects_by_fusion
from .shards import first_equal

#: The keys of a data set's config that only locate its files.
_PATH_KEYS = frozenset(
    ('data_root', 'ann_file', 'data_prefix', 'img_prefix', 'seg_prefix', 'backend_args')
)
#: The ways a config can name the stock RPN head. The last comes from a pure-Python config.
_STOCK_RPN_TYPES = ('RPNHead', 'mmdet.RPNHead', 'mmdet.models.dense_heads.rpn_head.RPNHead')


def sources_of(
    settings: dict[str, Any],
    test_cfg_keys: tuple[str, ...],
    detector: torch.nn.Module,
    split: runtime.Split,
    options: Options,
) -> list[dict[str, str]]:
    """Every ``Manifest.source`` that identifies this run.

    The data set is identified by its content, or by the paths and modification times of its files.
    New stores use the first source, which survives moving the files. Format version 1 accepts any
    of them.
    """
    settings = copy.deepcopy(settings)
    model, test_cfg = settings['model'], at(settings, test_cfg_keys[:-1]).pop(test_cfg_keys[-1])
    model.pop('train_cfg', None)
    # The head's own code may read keys that the plugin does not know.
    unknown_keys = {k: v for k, v in test_cfg.items() if k not in CFG_KEYS}
    configured = options.stages.fusion
    fusion = (configured.name, configured.exponents) if selects_by_fusion(options) else None
    selection = [tuple(options.selection), fusion, unknown_keys]
    if options.stages.class_filter is not None:
        selection.append(options.stages.class_filter.table.tolist())
    common = {
        'checkpoint': _digest(_weights(detector)),
        'model config': '',
        'data set': '',
        'selection setting': _digest(selection),
        'version of mmdet or torch': _digest([mmdet.__version__, str(torch.__version__)]),
    }
    models = [_digest([model])]
    rpn = at(settings, test_cfg_keys[: test_cfg_keys.index('test_cfg')]).get('rpn_head') or {}
    if str(rpn.get('type')).endswith('PostProcRPNHead'):  # same proposals as the stock head
        for name in _STOCK_RPN_TYPES:
            rpn['type'] = name
            models.append(_digest([model]))
    data_sets = [_digest(data(split)) for data in (_content, _paths_and_times)]
    return [{**common, 'model config': m, 'data set': d} for m in models for d in data_sets]


def copies_of(split: runtime.Split) -> np.ndarray:
    """For each image, the index of the first image file with the same content."""
    return first_equal(_digest([_file_content(sample.path)]) for sample in split.samples)


def _file_content(path: str) -> bytes | str:
    return Path(path).read_bytes() if os.path.isfile(path) else path


def _weights(detector: torch.nn.Module) -> Iterator[object]:
    for name, values in detector.state_dict().items():
        yield name
        yield values.double().numpy().tobytes()


def _content(split: runtime.Split) -> Iterator[object]:
    yield _without_paths(split.input_settings), split.class_names
    for path, truth, coco_id, *_ in split.samples:
        yield coco_id
        yield _file_content(path)
        yield from (array.tobytes() for array in truth)


def _without_paths(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_paths(item) for key, item in value.items() if key not in _PATH_KEYS}
    return list(map(_without_paths, value)) if isinstance(value, (list, tuple)) else value


def _paths_and_times(split: runtime.Split) -> Iterator[object]:
    yield split.input_settings, split.class_names
    for path, truth, coco_id, *_ in split.samples:
        status = os.stat(path) if os.path.exists(path) else None
        yield path, coco_id, status and (status.st_size, status.st_mtime_ns)
        yield from (array.tobytes() for array in truth)


def _digest(parts: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        content = part if isinstance(part, bytes) else literal(_sorted(part)).encode()
        digest.update(b'%d:' % len(content))
        digest.update(content)
    return digest.hexdigest()


def _sorted(value: object) -> object:
    """Sort dict keys recursively, since their order depends on how the configs were merged."""
    if isinstance(value, dict):
        return {key: _sorted(value[key]) for key in sorted(value, key=str)}
    return [_sorted(item) for item in value] if isinstance(value, (list, tuple)) else value
