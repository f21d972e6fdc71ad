"""``postproc.conf_thr``, ``postproc.max_per_class`` and ``max_per_img``."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Mapping, Sequence

import numpy as np

from ..config import values
from ..config.describe import first_classes, format_value
from ..config.traits import UNLIMITED
from ..instances import Instances
from ..kernels.limit import best_within_limits
from .base import LimitTables, Stage, StageConfig, UnderTTA

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class Limits(Stage):
    """Keeps the best detections that reach their class's threshold and fit under both caps.

    Suppression applies these limits itself, through the two functions below.
    """

    #: float32, one entry for each class or one for all. It tests the calibrated score.
    conf_thr: np.ndarray = field(default_factory=lambda: np.full(1, -np.inf, np.float32))
    #: int64, one entry for each class, or empty for no cap.
    max_per_class: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    max_per_img: int = UNLIMITED

    keys = ('conf_thr', 'max_per_class', 'max_per_img')
    per_class_keys = ('conf_thr', 'max_per_class')
    under_tta = UnderTTA.EITHER

    @classmethod
    def parse(cls, config: StageConfig) -> Limits:
        def threshold(key: str, value: object) -> float:
            return -np.inf if value is None else values.fraction(key, value)

        conf_thr = config.classes.table(*config.option('conf_thr'), threshold, -np.inf)
        caps = config.classes.table(*config.option('max_per_class'), values.count, UNLIMITED)
        if set(caps) == {UNLIMITED}:
            caps = []
        elif len(caps) == 1:
            caps *= config.classes.count(*config.option('max_per_class'))
        max_per_img = values.stock_count(config.key, config.test_cfg, 'max_per_img', config.head)
        return cls(np.array(conf_thr, np.float32), np.array(caps, np.int64), max_per_img)

    def describe(self, names: Sequence[str]) -> dict[str, str]:
        return {key: format_value(getattr(self, key), names) for key in self.keys}

    def summary(self, names: Mapping[int, str]) -> dict[str, str]:
        phrases = {}
        if np.isfinite(self.conf_thr).any():
            phrases['conf_thr'] = f'keep scores from {_by_class(self.conf_thr, names)}'
        if len(self.max_per_class):
            caps = _by_class(self.max_per_class, names)
            phrases['max_per_class'] = f'boxes an image at most {caps}'
        return phrases

    def lost_in_stock_tta(self, merge_decays: bool) -> list[str]:
        lost = ['max_per_class'] if len(self.max_per_class) else []
        if merge_decays and np.isfinite(self.conf_thr).any():
            lost.append('conf_thr')
        return lost

    def reported_labels(self, labels: np.ndarray) -> np.ndarray:
        if len(self.max_per_class) == 0:
            return labels
        return np.where(self.max_per_class[labels] == 0, -1, labels)

    @property
    def indexes_by_label(self) -> bool:
        return len(self.max_per_class) > 0 or len(self.conf_thr) > 1


def within_limits(instances: Instances, limits: LimitTables, max_num: int) -> Instances:
    """The detections that are kept from among the ``max_num`` best, by descending score."""
    return instances.take(best_within_limits(instances.scores, instances.labels, max_num, *limits))


def rows_within_limits(scores: Tensor, labels: Tensor, limits: LimitTables, max_num: int) -> Tensor:
    """The tensor form of ``within_limits``. It gives rows, and skips scores of minus infinity."""
    from ..tensor_ops.rows import best_rows, for_class, rank_in_class, take, true_rows

    rows = true_rows(scores > -math.inf)
    rows = rows.index_select(0, best_rows(scores.index_select(0, rows), max_num))
    scores, labels = take(rows, scores, labels)
    is_kept = scores >= for_class(limits.conf_thr, labels)
    if len(limits.max_per_class):
        is_kept = is_kept & (rank_in_class(labels) < for_class(limits.max_per_class, labels))
    return rows.index_select(0, true_rows(is_kept)[: limits.max_per_img])


def _by_class(table: np.ndarray, names: Mapping[int, str]) -> str:
    if len(set(table.tolist())) == 1:
        return f'{table[0]:.4g}'
    limited = (label for label in names if table[label] not in (-np.inf, UNLIMITED))
    return first_classes([f'{table[label]:.4g} for {names[label]}' for label in limited])
