"""The one list of the stages, in the order in which they run."""

# ruff: noqa: RUF009  (`_stage` makes a dataclass field)

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from ..config import values
from ..config.per_class import Classes
from ..config.traits import HeadTraits
from .base import LimitTables, Stage, StageConfig, UnderTTA
from .box_correction import BoxCorrection, is_one_correction
from .box_filter import BoxFilter
from .calibration import Calibration
from .classes import ClassFilter
from .consensus import Consensus
from .fusion import Fusion
from .limits import Limits
from .max_candidates import MaxCandidates
from .suppression.config import Method
from .suppression.stage import NO_SUPPRESSION, Suppression
from .voting import Voting

#: The keys that stages read from ``test_cfg`` itself, as stock mmdet does. All others are in
#: ``test_cfg.postproc``.
STOCK_KEYS = ('min_bbox_size', 'nms', 'max_per_img')


def _stage(kind: type[Stage], default: Stage | None = None) -> Any:
    return dataclasses.field(default=default, metadata={'stage': kind})


@dataclass(frozen=True, eq=False)
class Stages:
    """The settings of every stage, in order. None switches one off.

    To add a stage, write its module and add its field here.
    """

    class_filter: ClassFilter | None = _stage(ClassFilter)
    max_candidates: MaxCandidates | None = _stage(MaxCandidates)
    fusion: Fusion = _stage(Fusion, Fusion())
    box_filter: BoxFilter = _stage(BoxFilter, BoxFilter())
    consensus: Consensus | None = _stage(Consensus)
    suppression: Suppression | None = _stage(Suppression)
    voting: Voting | None = _stage(Voting)
    box_correction: BoxCorrection | None = _stage(BoxCorrection)
    calibration: Calibration | None = _stage(Calibration)
    limits: Limits = _stage(Limits, Limits())

    #: How many classes the stages' tables are for, if that is known.
    num_classes: int | None = None

    @classmethod
    def parse(cls, test_cfg: Mapping[str, Any], head: HeadTraits, key: str) -> Stages:
        """Check the stages' keys in a ``test_cfg``, named ``key`` in errors. Others are ignored."""
        postproc = values.section(f'{key}.postproc', test_cfg.get('postproc'))
        classes = Classes(
            head.num_classes, postproc.get('class_names'), f'{key}.postproc.class_names'
        )
        config = StageConfig(key, test_cfg, postproc, head, classes)
        parsed: dict[str, Any] = {name: kind.parse(config) for name, kind in STAGES.items()}
        return cls(**parsed, num_classes=classes.known_count)

    def __iter__(self) -> Iterator[Stage]:
        """The stages that are switched on."""
        return filter(None, (getattr(self, name) for name in STAGES))

    def without(self, place: UnderTTA) -> Stages:
        """With the stages that have this place under TTA switched off."""
        names = (name for name, kind in STAGES.items() if kind.under_tta is place)
        return dataclasses.replace(self, **{name: getattr(Stages, name) for name in names})

    def describe(self, names: Sequence[str]) -> dict[str, str]:
        """``Stage.describe`` of all stages, with 'none' for those that are switched off."""
        rows: dict[str, str] = {}
        for name, kind in STAGES.items():
            stage = getattr(self, name)
            rows.update(stage.describe(names) if stage else {kind.keys[0]: 'none'})
        return rows

    def reported_labels(self, num_classes: int) -> np.ndarray:
        """(num_classes,) the label under which each class is reported, or -1 for never."""
        labels = np.arange(num_classes)
        for stage in self:
            labels = np.where(labels < 0, -1, stage.reported_labels(labels.clip(0)))
        return labels

    @property
    def method(self) -> Method | None:
        """The checked ``nms`` dict."""
        return None if self.suppression is None else self.suppression.method

    @cached_property
    def phases(self) -> tuple[list[Stage], list[Stage]]:
        """The stages to run before suppression, and from there on.

        Suppression applies the limits as it goes, so that it can stop early and the stages after
        it get the fewest boxes. Those change no ranking, so the result is that of the listed order.
        """
        stages = list(dataclasses.replace(self, suppression=self.suppression or NO_SUPPRESSION))
        stages.remove(self.limits)
        first = [type(stage) for stage in stages].index(Suppression)
        return stages[:first], stages[first:]

    @cached_property
    def limit_tables(self) -> LimitTables:
        """The limits for scores that are not yet calibrated."""
        conf_thr, calibration = self.limits.conf_thr, self.calibration
        if calibration is not None:
            conf_thr = calibration.score_map.old_thresholds(conf_thr)
        return LimitTables(conf_thr, self.limits.max_per_class, self.limits.max_per_img)

    @cached_property
    def label_bound(self) -> int | None:
        """Labels must be below this, because some table is indexed by them. None where none is."""
        return self.num_classes if any(stage.indexes_by_label for stage in self) else None


#: Each stage's class, by the name of its field.
STAGES: dict[str, type[Stage]] = {
    field.name: field.metadata['stage'] for field in dataclasses.fields(Stages) if field.metadata
}


def postproc_keys(*places: UnderTTA) -> list[str]:
    """The keys of ``postproc`` that belong to the stages with one of these places under TTA."""
    kinds = (kind for kind in STAGES.values() if kind.under_tta in places)
    return [key for kind in kinds for key in kind.keys if key not in STOCK_KEYS]


def class_lists(options: Mapping[str, Any]) -> dict[str, Sequence[object]]:
    """Those keys of ``postproc`` or ``nms`` that list a value for each class."""
    keys = (key for kind in STAGES.values() for key in kind.per_class_keys)
    lists = {key: options[key] for key in keys if values.is_sequence(options.get(key))}
    if is_one_correction(lists.get('box_correction')):
        del lists['box_correction']
    return lists
