"""Capturing a head's candidates, or replacing its stages, while its detector predicts as usual.

``check``, the tuner and test-time augmentation need this. A plain prediction does not.
"""

from __future__ import annotations

import dataclasses
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Callable, Iterator, NamedTuple, Sequence

from torch import nn

from ..core.instances import Instances
from ..core.options import Options
from ..core.stages.order import Stages
from .calls import Meta
from .declarations import Declarations


class CapturedImage(NamedTuple):
    """One image as it entered the pipeline: selected and decoded, but not yet fused."""

    candidates: Instances
    options: Options
    #: False if the head's own code chose the candidates.
    selected_by_plugin: bool


@dataclass
class Capture:
    """What a caller wants of some heads, and what they have recorded for it."""

    #: What to run in place of the head's own stages, as for one view of a test-time augmentation.
    stages: Stages | None = None
    #: False lets the head stop at the candidates that decide its result.
    all_candidates: bool = True
    #: The metas of the images being predicted, for hooks that mmdet 2 calls without them.
    metas: Sequence[Meta] | None = None
    #: The plugin has selected the candidates that a user's hook may pass back to it.
    selected_by_plugin: bool = False

    images: list[CapturedImage] = field(default_factory=list)
    #: Of several heads, such as a teacher's and a student's, the one that ran.
    head: nn.Module | None = None
    #: Each repeats a call's post-processing, under the head's ``test_cfg`` as it is then.
    replays: list[Callable[[], object]] = field(default_factory=list)


@contextmanager
def capture_candidates(heads: Sequence[nn.Module], capture: Capture) -> Iterator[Capture]:
    """Keep a capture open at these heads. Other heads, and other threads, are not affected."""
    thread = threading.get_ident()
    for head in heads:
        by_thread = vars(head).setdefault('_postproc_captures', {})
        by_thread.setdefault(thread, []).append(capture)
    try:
        yield capture
    finally:
        for head in heads:
            head._postproc_captures[thread].pop()
            if not head._postproc_captures[thread]:
                del head._postproc_captures[thread]


def open_captures(head: nn.Module) -> list[Capture]:
    """Those of this thread, the outermost first."""
    by_thread = vars(head).get('_postproc_captures')
    return by_thread.get(threading.get_ident(), []) if by_thread else []


def record(head: nn.Module, image: CapturedImage) -> Stages:
    """Give an image to the open captures, and return the stages to run on it."""
    stages = image.options.stages
    for capture in open_captures(head):
        capture.images.append(image)
        capture.head = head
        if capture.stages is not None:  # only a prediction can tell whether there is a factor
            stages = dataclasses.replace(capture.stages, fusion=stages.fusion)
    return stages


def find_heads(model: nn.Module) -> list[nn.Module]:
    """The plugin's heads that may make a model's detections.

    A tracker keeps its detector inside, and a semi-supervised model has a teacher and a student.
    """
    heads = [
        module.postproc_profile.family(module).worker()
        for place, module in list(model.named_modules())
        if isinstance(module, Declarations) and place.rpartition('.')[2] != 'rpn_head'
    ]
    return list(dict.fromkeys(heads))  # an RoI head's worker is one of the modules too


def refines_detections(model: nn.Module) -> bool:
    """Whether a head of the model changes the boxes or scores after the plugin has made them."""
    heads = (module for module in model.modules() if isinstance(module, Declarations))
    return any(head.postproc_profile.family.refines_detections for head in heads)
