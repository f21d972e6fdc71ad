"""Types, constants and context managers shared by the backends of all mmdet versions."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..errors import InputError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_STDOUT = 1

#: The kinds of annotation. Only an ``OBJECT`` counts towards recall. A detection is ignored if it
#: lies in a crowd region or matches a difficult object.
OBJECT, CROWD, DIFFICULT = range(3)
#: Federated labels add rows without a box. An unmatched detection is ignored if its class is
#: ``UNVERIFIED`` and not ``VERIFIED`` in its image.
UNVERIFIED, VERIFIED = range(3, 5)
#: The label of a region that is ignored for every class.
ANY_CLASS = -1

#: The value of ``Split.evaluator`` for a config that uses COCO's evaluation.
COCO_METRIC = 'CocoMetric'

#: A dummy proposal for a detector without an RPN, such as Fast R-CNN.
PROPOSAL = (8.0, 8.0, 72.0, 72.0)
#: The meta keys that hold an image's size at each step of preprocessing.
SHAPE_KEYS = ('ori_shape', 'img_shape', 'pad_shape', 'batch_input_shape')


class Prediction(NamedTuple):
    """A detector's output for one image, in original pixels and in no particular order."""

    boxes: np.ndarray  # (N, 4), x1 y1 x2 y2
    scores: np.ndarray  # (N,)
    labels: np.ndarray  # (N,)


class Evaluation(NamedTuple):
    """The outcome of a test loop."""

    metrics: dict[str, float]  # under mmdet's names, such as 'bbox_mAP', without a prefix
    detections: list[Prediction]  # in the order of the data set


class Truth(NamedTuple):
    """The annotations of one image, or of several concatenated."""

    boxes: np.ndarray  # (N, 4) float64, x y width height, as in COCO's evaluation
    labels: np.ndarray  # (N,) int64
    kinds: np.ndarray  # (N,) int64, such as OBJECT or CROWD

    @classmethod
    def from_corners(cls, corners: ArrayLike, labels: ArrayLike, kinds: ArrayLike) -> Truth:
        """Build from (N, 4) x1, y1, x2, y2 boxes, (N,) labels and (N,) kinds."""
        boxes = np.array(corners, np.float64)
        if boxes.size and boxes.shape[1:] != (4,):
            raise InputError('the ground truth must be axis-aligned boxes of 4 numbers')
        boxes = boxes.reshape(-1, 4)
        boxes[:, 2:] -= boxes[:, :2]
        return cls(boxes, np.array(labels, np.int64), np.array(kinds, np.int64))

    def federated(self, verified: np.ndarray) -> Truth:
        """Add the rows which state that only the ``verified`` classes are fully labelled."""
        labels, kinds = [ANY_CLASS, *verified], [UNVERIFIED] + [VERIFIED] * len(verified)
        extra_rows = (
            np.zeros((len(labels), 4)),
            np.array(labels, np.int64),
            np.array(kinds, np.int64),
        )
        return Truth._make(map(np.concatenate, zip(self, extra_rows)))


class Sample(NamedTuple):
    """One image of a data set."""

    path: str
    truth: Truth
    coco_id: Any = None
    #: Only for federated labels: the classes of which every object is labelled.
    verified: np.ndarray | None = None
    #: Width and height, where the annotations give them.
    size: tuple[float, float] | None = None


@contextlib.contextmanager
def as_input_error(what: str) -> Iterator[None]:
    """Re-raise any error as a one-line ``InputError`` that starts with ``what``.

    mmdet raises many exception types for a mistake in a config or a data set.
    """
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        reason = ' '.join(str(error).split())
        if len(reason) > 500:  # a data loader's worker gives its cause last, after a traceback
            reason = f'{reason[:250]} ... {reason[-250:]}'
        raise InputError(f'{what}: {type(error).__name__}: {reason}') from error


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Suppress the progress bars, tables, logs and warnings of mmdet and its libraries."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    # The descriptor is redirected because mmcv's progress bar keeps the sys.stdout of its import.
    sys.stdout.flush()
    stdout = os.dup(_STDOUT)
    try:
        with open(os.devnull, 'w') as devnull, warnings.catch_warnings():
            os.dup2(devnull.fileno(), _STDOUT)
            warnings.simplefilter('ignore')
            yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, _STDOUT)
        os.close(stdout)
        logging.disable(level)
