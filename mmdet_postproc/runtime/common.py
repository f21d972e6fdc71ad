"""What the runtimes of all mmdet versions share."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError

_STDOUT = 1

#: The kinds of annotation. Only an object must be found. A detection is neither right nor wrong if
#: it lies in a crowd region, or if it matches a difficult object.
OBJECT, CROWD, DIFFICULT = range(3)
#: Federated labels add rows without a box. In a class that is ``UNVERIFIED`` and not ``VERIFIED``
#: in an image, a detection that matches no object is neither right nor wrong.
UNVERIFIED, VERIFIED = range(3, 5)
#: The label of a region that is ignored for every class.
ANY_CLASS = -1

#: What ``Split.evaluator`` is where the config scores by COCO's rules.
COCO_METRIC = 'CocoMetric'

#: For a detector that has no RPN, as Fast R-CNN.
PROPOSAL = (8.0, 8.0, 72.0, 72.0)
#: The keys under which mmdet notes an image's size at each step of its preparation.
SHAPE_KEYS = ('ori_shape', 'img_shape', 'pad_shape', 'batch_input_shape')


class Prediction(NamedTuple):
    """What a detector gave for one image, in its original pixels and in no particular order."""

    boxes: np.ndarray  # (N, 4), x1 y1 x2 y2
    scores: np.ndarray  # (N,)
    labels: np.ndarray  # (N,)


class Evaluation(NamedTuple):
    """The outcome of a test loop."""

    metrics: dict[str, float]  # under mmdet's names, such as 'bbox_mAP', without a prefix
    detections: list[Prediction]  # in the order of the data set


class Truth(NamedTuple):
    """The annotations of one image, or of several in a row."""

    boxes: np.ndarray  # (N, 4) float64, x y width height: the numbers that COCO's evaluation uses
    labels: np.ndarray  # (N,) int64
    kinds: np.ndarray  # (N,) int64

    @classmethod
    def from_corners(cls, corners: Any, labels: Any, kinds: Any) -> Truth:
        boxes = np.array(corners, np.float64)
        if boxes.size and boxes.shape[1:] != (4,):
            raise InputError('the ground truth must be upright boxes of 4 numbers')
        boxes = boxes.reshape(-1, 4)
        boxes[:, 2:] -= boxes[:, :2]
        return cls(boxes, np.array(labels, np.int64), np.array(kinds, np.int64))

    def federated(self, verified: np.ndarray) -> Truth:
        """For an image in which only these classes have all their objects labelled."""
        labels, kinds = [ANY_CLASS, *verified], [UNVERIFIED] + [VERIFIED] * len(verified)
        more = np.zeros((len(labels), 4)), np.array(labels, np.int64), np.array(kinds, np.int64)
        return Truth._make(map(np.concatenate, zip(self, more)))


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
def explained(what: str) -> Iterator[None]:
    """mmdet raises errors of any type for a user's mistake. Turn them into one line."""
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
