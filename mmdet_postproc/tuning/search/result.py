"""What a search hands back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..calibration import Reliability
from ..plan import Plan
from ..score.objectives import Objective, pooled
from ..score.precision_target import RecallAtPrecision
from ..score.trials import Setting, Trials

#: The threshold at which mmdet draws boxes unless told otherwise.
USUAL_THRESHOLD = 0.3


class Cell(NamedTuple):
    """One setting of the grid."""

    test_cfg: Setting
    #: What the search goes by. Higher is better.
    merit: float
    score: float
    class_scores: np.ndarray
    #: Its parameters and further figures, as grid.csv shows them.
    fields: dict[str, Any]


class Axis(NamedTuple):
    title: str
    labels: list[str]


class Grid(NamedTuple):
    rows: Axis
    columns: Axis
    #: Row by row. Any that follow the last row were tried while refining.
    cells: list[Cell]
    best: int
    #: The parameters of the best cell that are at an end of their range.
    edges: list[str]
    #: On how many of the images the cells were scored.
    images: int


class Step(NamedTuple):
    """A stage of the search, or a baseline."""

    name: str
    title: str
    test_cfg: Setting
    #: The score on the images that chose the setting.
    fitted: float
    #: The score when each fold's setting is chosen on the other folds.
    held_out: float
    counts: np.ndarray  # (classes, 4), on all images
    held_out_counts: np.ndarray
    #: For each image, its wrong boxes less its right ones.
    mistakes: np.ndarray

    @property
    def held_out_pooled(self) -> dict[str, float]:
        """Precision, recall and F1 of all classes together, at IoU 0.5."""
        return pooled(self.held_out_counts)


class Promise(NamedTuple):
    """A precision target, and how a setting stands to it."""

    #: None for all classes together.
    class_name: str | None
    target: float
    objects: int
    #: The precision on the tuning images, less the margin for chance.
    assured: float
    held_out_precision: float
    held_out_recall: float

    @property
    def is_made(self) -> bool:
        return self.assured >= self.target


class Calibration(NamedTuple):
    """How well scores tell the share of boxes that is right. ``after`` is on held-out images."""

    before: Reliability
    after: Reliability


class Profile(NamedTuple):
    """A setting in detail, on all images. All but ``mean_ap`` is at IoU 0.5."""

    mean_ap: float
    ap50: float
    counts: np.ndarray  # (classes, 4), with the columns of ``kernels``
    conf_thr: np.ndarray  # (classes,); -inf for none
    max_per_class: list[int | None]
    curves: np.ndarray  # (CONFIDENCES, classes, 4): the counts if ``conf_thr`` had that value
    losses: dict[str, int]


@dataclass(frozen=True)
class Choice:
    """Steps that were compared under one objective, and the one that came out."""

    objective: Objective
    #: The starting config first, then any other baseline, then the search's steps.
    steps: list[Step]
    #: What a user would do without the tuner.
    baseline: Step
    #: The simplest step that cannot be told from the best on held-out images.
    best: Step
    #: The step to write: ``best``, with its ``min_score`` and calibration if it has them.
    chosen: Step
    #: How much better than ``baseline`` it is on held-out images.
    gain: float
    #: The 95% interval of ``gain``.
    interval: tuple[float, float]
    #: Empty without a precision target or floor.
    promises: list[Promise]

    @property
    def has_precision_target(self) -> bool:
        """Whether the precision is the objective's own, and not a floor under another."""
        return isinstance(self.objective, RecallAtPrecision)

    @property
    def kept_start(self) -> bool:
        return self.chosen is self.steps[0]

    @property
    def test_cfg(self) -> Setting:
        return self.chosen.test_cfg

    def step(self, name: str) -> Step | None:
        return next((step for step in self.steps if step.name == name), None)


@dataclass(frozen=True)
class Result(Choice):
    plan: Plan
    #: For running more settings on the same candidates.
    trials: Trials
    grid: Grid
    before: Profile
    after: Profile
    calibration: Calibration | None
    #: For mAP: thresholds on top of ``test_cfg``.
    operating_point: Choice | None
    notes: list[str]
    #: For each config that was written, by its file's name: the lines that set what was tuned.
    changed_lines: dict[str, str] = field(default_factory=dict)
