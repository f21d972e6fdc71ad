"""What the runtimes of all mmdet versions share."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_STDOUT = 1


class Detections(NamedTuple):
    """The detections of one image, in its original pixels and in no particular order."""

    boxes: np.ndarray  # (N, 4), x1 y1 x2 y2
    scores: np.ndarray  # (N,)
    labels: np.ndarray  # (N,)


class Evaluation(NamedTuple):
    """The outcome of a test loop."""

    metrics: dict[str, float]  # under mmdet's names, such as 'bbox_mAP', without a prefix
    detections: list[Detections]  # in the order of the data set


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Drop the progress bars, tables, logs and warnings of mmdet and its libraries."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    # The descriptor is redirected because mmcv's progress bar keeps the sys.stdout of its import.
    sys.stdout.flush()
    stdout = os.dup(_STDOUT)
    try:
        with open(os.devnull, 'w') as nowhere, warnings.catch_warnings():
            os.dup2(nowhere.fileno(), _STDOUT)
            warnings.simplefilter('ignore')
            yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, _STDOUT)
        os.close(stdout)
        logging.disable(level)
