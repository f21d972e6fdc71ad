"""The result of a search."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..calibration import Reliability
from ..plan import Plan
from ..score.objectives import Objective, pooled
from ..score.precision_target import RecallAtPrecision
from ..score.trials import Setting, Trials

#: mmdet's default score threshold for visualisation.
DEFAULT_THRESHOLD = 0.3


class Cell(NamedTuple):
    """One setting of the grid."""

    test_cfg: Setting
    #: The value that the search maximises.
    merit: float
    score: float
    class_scores: np.ndarray
    #: Its parameters and further figures, as grid.csv shows them.
    fields: Mapping[str, object]


class Axis(NamedTuple):
    title: str
    labels: list[str]


class SearchGrid(NamedTuple):
    """The scored cells of the grid search."""

    rows: Axis
    columns: Axis
    #: In row-major order, followed by the settings that the local search tried.
    cells: list[Cell]
    best: int
    #: The parameters of the best cell that are at an end of their range.
    edges: list[str]
    #: The number of images on which the cells were scored.
    images: int


class Step(NamedTuple):
    """A step of the search, or a baseline."""

    name: str
    title: str
    test_cfg: Setting
    #: The score on the images that the setting was fitted to.
    fitted: float
    #: The cross-validated score.
    held_out: float
    counts: np.ndarray  # (classes, 4), on all images
    held_out_counts: np.ndarray
    #: For each image, its false positives minus its true positives.
    fp_minus_tp: np.ndarray

    @property
    def held_out_pooled(self) -> dict[str, float]:
        """Precision, recall and F1 of all classes together, at IoU 0.5."""
        return pooled(self.held_out_counts)


class TargetStatus(NamedTuple):
    """A precision target, and whether a setting meets it."""

    #: None for all classes together.
    class_name: str | None
    target: float
    objects: int
    #: The lower confidence bound of the precision on the tuning images.
    lower_bound: float
    held_out_precision: float
    held_out_recall: float

    @property
    def is_met(self) -> bool:
        return self.lower_bound >= self.target


class CalibrationReport(NamedTuple):
    """Reliability diagrams of the starting config and, on held-out images, of the tuned one."""

    before: Reliability
    after: Reliability


class SettingProfile(NamedTuple):
    """A detailed evaluation on all images. Everything but ``mean_ap`` is at IoU 0.5."""

    mean_ap: float
    ap50: float
    counts: np.ndarray  # (classes, 4), with the columns of ``kernels``
    conf_thr: np.ndarray  # (classes,); -inf for none
    max_per_class: list[int | None]
    curves: np.ndarray  # (CONFIDENCES, classes, 4): the counts if ``conf_thr`` had that value
    losses: dict[str, int]


@dataclass(frozen=True)
class StepComparison:
    """The steps that were compared under one objective, and the selected one."""

    objective: Objective
    #: The starting config first, then any other baseline, then the search's steps.
    steps: list[Step]
    #: What a user would do without the tuner.
    baseline: Step
    #: The simplest step that ties with the best on held-out images.
    best: Step
    #: The step to write: ``best``, with its ``min_score`` and calibration if it has them.
    chosen: Step
    #: How much better than ``baseline`` it is on held-out images.
    gain: float
    #: The 95% interval of ``gain``.
    interval: tuple[float, float]
    #: Empty without a precision target or a minimum precision.
    precision_targets: list[TargetStatus]

    @property
    def has_precision_target(self) -> bool:
        """Whether the objective is recall-at-precision, as opposed to F1 or LRP with minimums."""
        return isinstance(self.objective, RecallAtPrecision)

    @property
    def kept_start(self) -> bool:
        """Whether the starting config was selected."""
        return self.chosen is self.steps[0]

    @property
    def test_cfg(self) -> Setting:
        """The selected ``test_cfg``."""
        return self.chosen.test_cfg

    def step(self, name: str) -> Step | None:
        """The step of this name, or None if the search had none."""
        return next((step for step in self.steps if step.name == name), None)


@dataclass(frozen=True)
class TuningResult(StepComparison):
    """The result of ``tune``, ``tune_results`` or ``search``.

    ``test_cfg`` is the tuned setting, ``gain`` its cross-validated gain over the baseline, and
    ``interval`` the 95% confidence interval of that gain.
    """

    plan: Plan
    #: For running more settings on the same candidates.
    trials: Trials
    grid: SearchGrid
    before: SettingProfile
    after: SettingProfile
    calibration: CalibrationReport | None
    #: For mAP: thresholds on top of ``test_cfg``.
    operating_point: StepComparison | None
    notes: list[str]
    #: For each config that was written, by its file's name: the lines that set what was tuned.
    changed_lines: dict[str, str] = field(default_factory=dict)
