"""Drive the installed mmdet through calls that are the same on every major version.

``NAME``
    ``'mmdet2'`` or ``'mmdet3'``, the dialect that a config must be written in.
``POSTPROCESS_METHOD``
    The dense head's method that turns a batch of network outputs into detections.
``coco_test_options(annotations, images, classes)``
    The options that point a config's test split at a data set in COCO format.
``build_detector(config, checkpoint=None)``
    The detector on the CPU, in evaluation mode.
``run_test(config, detector)``
    mmdet's own test loop over the test split, as an :class:`Evaluation`.

mmdet prints as it works. Wrap the calls in :func:`quiet` to keep that from the user.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..stack import MMDET2
from .common import Detections, Evaluation, quiet

if MMDET2:
    from . import mmdet2 as _backend
else:
    from . import mmdet3 as _backend  # type: ignore[no-redef]

NAME = _backend.NAME
POSTPROCESS_METHOD = _backend.POSTPROCESS_METHOD
coco_test_options = _backend.coco_test_options
build_detector = _backend.build_detector
run_test = _backend.run_test

__all__ = [
    'NAME',
    'POSTPROCESS_METHOD',
    'Detections',
    'Evaluation',
    'build_detector',
    'coco_test_options',
    'load_config',
    'quiet',
    'run_test',
]


def load_config(path: str | Path, options: Mapping[str, Any] | None = None) -> Any:
    """Read a config and do its ``custom_imports``. ``options`` are as in ``--cfg-options``."""
    config = _backend.Config.fromfile(str(path))
    config.merge_from_dict(dict(options or {}))
    return config
