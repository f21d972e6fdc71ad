"""Capture a head's candidates, or replace its stages, during a normal prediction.

Used by ``check``, the tuner and test-time augmentation.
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
    #: False if a user's override selected the candidates.
    selected_by_plugin: bool


@dataclass
class Capture:
    """The settings of a capture, and the data that heads record into it."""

    #: Stages to run instead of the head's, such as the per-view stages of test-time augmentation.
    stages: Stages | None = None
    #: If False, the head may use a shortlist of candidates that gives the same result.
    all_candidates: bool = True
    #: The metas of the images being predicted, for hooks that mmdet 2 calls without them.
    metas: Sequence[Meta] | None = None
    #: Whether the plugin selected the candidates that an overriding hook passes back to it.
    selected_by_plugin: bool = False

    images: list[CapturedImage] = field(default_factory=list)
    #: The head that ran, if there are several, such as a teacher's and a student's.
    head: nn.Module | None = None
    #: Functions that repeat a call's post-processing with the head's current ``test_cfg``.
    replays: list[Callable[[], object]] = field(default_factory=list)


@contextmanager
def capture_candidates(heads: Sequence[nn.Module], capture: Capture) -> Iterator[Capture]:
    """Record the candidates of ``heads`` inside a ``with`` block, in this thread only.

    Args:
        heads: Heads with a mixin, as returned by ``find_heads``.
        capture: The settings. It also receives the recorded images.

    Yields:
        ``capture``.
    """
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
    """Return the head's active captures in this thread, outermost first."""
    by_thread = vars(head).get('_postproc_captures')
    return by_thread.get(threading.get_ident(), []) if by_thread else []


def record(head: nn.Module, image: CapturedImage) -> Stages:
    """Add an image to the active captures, and return the stages to run on it."""
    stages = image.options.stages
    for capture in open_captures(head):
        capture.images.append(image)
        capture.head = head
        if capture.stages is not None:  # only a prediction can tell whether there is a factor
            stages = dataclasses.replace(capture.stages, fusion=stages.fusion)
    return stages


def find_heads(model: nn.Module) -> list[nn.Module]:
    """Return the heads with a mixin that can produce a model's detections, excluding RPNs.

    The search is recursive: a tracker wraps its detector, and a semi-supervised model has a teacher
    and a student.
    """
    heads = [
        module.postproc_profile.family(module).worker()
        for path, module in list(model.named_modules())
        if isinstance(module, Declarations) and path.rpartition('.')[2] != 'rpn_head'
    ]
    return list(dict.fromkeys(heads))  # an RoI head's worker is one of the modules too


def refines_detections(model: nn.Module) -> bool:
    """Whether a head of the model changes the boxes or scores after the plugin has made them."""
    heads = (module for module in model.modules() if isinstance(module, Declarations))
    return any(head.postproc_profile.family.refines_detections for head in heads)
