"""Asking a head for its candidates, while its detector predicts in its own way."""

from __future__ import annotations

import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Callable, Iterator, NamedTuple

from ..core.candidates import Candidates
from ..core.options import Options, Stages
from .bases import Declarations


class Answer(NamedTuple):
    """One image as it entered the pipeline: selected, decoded and rescaled, but not yet fused."""

    candidates: Candidates
    options: Options
    #: False if the head's own code chose the candidates.
    selected_by_plugin: bool
    #: The image's meta if the boxes are still in the input's pixels, as they are before masks.
    unscaled: Any


@dataclass
class Request:
    #: What to run in place of the head's own stages, as for one view of a test-time augmentation.
    stages: Stages | None = None
    #: The meta of the image whose candidates the plugin is handing to a user's hook. That may hand
    #: them back, and on mmdet 2 without the meta.
    handed_over: Any = None
    #: False lets the head stop at the candidates that decide its result.
    wants_all: bool = True
    #: For a box head under mmdeploy 0.x, which tells the last stage of a cascade no image size.
    metas: Any = None
    answers: list[Answer] = field(default_factory=list)
    #: Of several heads that were asked, such as a teacher's and a student's, the one that ran.
    answered_by: Any = None
    #: Each does a call's post-processing again, under the head's ``test_cfg`` as it is then.
    replays: list[Callable[[], Any]] = field(default_factory=list)


@contextmanager
def asking(heads: list[Any], request: Request) -> Iterator[Request]:
    """Keep a request open at these heads. Other heads, and other threads, notice nothing."""
    thread = threading.get_ident()
    for head in heads:
        open_requests = vars(head).setdefault('_postproc_requests', {})
        open_requests.setdefault(thread, []).append(request)
    try:
        yield request
    finally:
        for head in heads:
            head._postproc_requests[thread].pop()
            if not head._postproc_requests[thread]:
                del head._postproc_requests[thread]


def requests_at(head: Any) -> list[Request]:
    open_requests = vars(head).get('_postproc_requests')
    return open_requests.get(threading.get_ident(), []) if open_requests else []


def find_heads(model: Any) -> list[Any]:
    """The plugin's heads that may make a model's detections.

    A tracker keeps its detector inside, and a semi-supervised model has a teacher and a student.
    """
    heads = [
        module.postproc_profile.family(module).worker()
        for place, module in list(model.named_modules())
        if isinstance(module, Declarations) and place.rpartition('.')[2] != 'rpn_head'
    ]
    return list(dict.fromkeys(heads))  # an RoI head's worker is one of the modules too


def changes_afterwards(model: Any) -> bool:
    """Whether a head of the model goes on to change the plugin's detections."""
    heads = (module for module in model.modules() if isinstance(module, Declarations))
    return any(head.postproc_profile.family.changes_afterwards for head in heads)
