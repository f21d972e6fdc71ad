"""What a search hands back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..plan import Plan
from ..score.objectives import Objective
from ..score.trials import Setting, Trials


class Cell(NamedTuple):
    """One setting that was scored on all images."""

    test_cfg: Setting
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


class Step(NamedTuple):
    """A stage of the search, or a baseline."""

    name: str
    title: str
    test_cfg: Setting
    #: The score on the images that chose the setting.
    fitted: float
    #: The score when each fold's setting is chosen on the other folds.
    held_out: float
    #: Precision, recall and F1 of the held-out detections of all classes together, at IoU 0.5.
    held_out_pooled: dict[str, float]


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
class Result:
    plan: Plan
    objective: Objective
    #: For running more settings on the same candidates.
    trials: Trials
    grid: Grid
    #: The starting config first, then any other baseline, then the search's steps.
    steps: list[Step]
    #: The search's step with the best fitted score.
    best: Step
    #: How much better than the starting config ``best`` is on held-out images.
    gain: float
    #: The 95% bootstrap interval of ``gain``.
    interval: tuple[float, float]
    kept_start: bool
    before: Profile
    after: Profile
    notes: list[str]

    @property
    def chosen(self) -> Step:
        """The best step, or the starting config if that was not beaten."""
        return self.steps[0] if self.kept_start else self.best

    @property
    def test_cfg(self) -> Setting:
        return self.chosen.test_cfg
