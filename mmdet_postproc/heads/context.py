"""What a caller far up the stack tells a head, without changing the head. Safe across threads."""

from __future__ import annotations

from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Iterator, NamedTuple

from ..core.candidates import Candidates
from ..core.options import Options, Stages


class Record(NamedTuple):
    """One image as it entered the pipeline: selected, decoded and rescaled, but not yet fused."""

    candidates: Candidates
    options: Options
    #: False if the head's own code chose the candidates.
    selected_by_plugin: bool


class View(NamedTuple):
    """How ``head`` treats one view of a test-time augmentation."""

    head: Any
    stages: Stages


recorders: ContextVar[tuple[list[Record], ...]] = ContextVar('recorders', default=())
#: True while the plugin hands its own candidates to a user's ``_bbox_post_process``.
selected_by_plugin: ContextVar[bool] = ContextVar('selected_by_plugin', default=False)
view: ContextVar[View | None] = ContextVar('view', default=None)


@contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def recording() -> Iterator[list[Record]]:
    """Collect a record of each image that any head sends through the pipeline meanwhile."""
    records: list[Record] = []
    with setting(recorders, (*recorders.get(), records)):
        yield records
