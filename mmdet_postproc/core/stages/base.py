"""What a stage declares. The pipeline, ``check``, TTA, export and the tuner use only this."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Mapping, NamedTuple, Sequence, TypeVar

import numpy as np

from ...errors import InputError, OptionError
from ..config.per_class import Classes
from ..config.traits import HeadTraits
from ..instances import Instances

if TYPE_CHECKING:
    import torch

S = TypeVar('S', bound='Stage')

#: The most pairs of overlapping boxes that one stage may look at: a few seconds' work.
MAX_PAIRS = 1_000_000_000


class UnderTTA(enum.Enum):
    """Where a stage runs under test-time augmentation. Unless that is only on each view,
    ``tta_cfg.postproc`` takes its keys too."""

    EACH_VIEW = enum.auto()
    MERGED = enum.auto()
    #: ``views.plan`` decides, by the method that merges.
    EITHER = enum.auto()


class StageConfig(NamedTuple):
    """What a stage reads its settings from."""

    #: The name of ``test_cfg`` in error messages.
    key: str
    test_cfg: Mapping[str, Any]
    postproc: Mapping[str, Any]
    head: HeadTraits
    classes: Classes

    def option(self, name: str, default: object = None) -> tuple[str, Any]:
        """The full key and the value of an option in ``postproc``. None takes the default."""
        value = self.postproc.get(name)
        return f'{self.key}.postproc.{name}', default if value is None else value


class LimitTables(NamedTuple):
    """``Limits`` for scores that are not yet calibrated, as the kernels take them."""

    conf_thr: np.ndarray
    max_per_class: np.ndarray
    max_per_img: int


class Context(NamedTuple):
    """What the stages from suppression on may need beside the boxes that they are given."""

    #: The boxes as they entered suppression.
    candidates: Instances
    limits: LimitTables
    #: One for each of ``candidates.sources``, or None if all boxes are one head's.
    weights: Sequence[float] | None
    #: Where mmcv's own methods run.
    device: str | torch.device


class TensorContext(NamedTuple):
    """``Context`` for the tensor forms."""

    candidates: Instances
    limits: LimitTables
    num_classes: int
    #: (2,) float32 width and height of the image, in the boxes' pixels.
    image_size: torch.Tensor


@dataclass(frozen=True, eq=False)
class Stage:
    """One step of post-processing, with its checked settings as fields.

    A subclass gives ``keys``, ``parse``, ``describe``, ``apply`` and ``apply_tensors``. The other
    members have defaults that suit a stage which treats each box on its own.
    """

    #: The config keys that it reads. The first names the stage.
    keys: ClassVar[tuple[str, ...]]
    #: Those of them that can be a list with a value for each class.
    per_class_keys: ClassVar[tuple[str, ...]] = ()
    under_tta: ClassVar[UnderTTA] = UnderTTA.EACH_VIEW

    @classmethod
    def parse(cls: type[S], config: StageConfig) -> S | None:
        """Check the stage's keys. Return its settings, or None if it is switched off."""
        raise NotImplementedError

    def describe(self, names: Sequence[str]) -> dict[str, str]:
        """Each key's value as ``check`` prints it. ``names`` are the classes', or empty."""
        raise NotImplementedError

    def apply(self, instances: Instances, context: Context) -> Instances:
        """Run the stage on the NumPy columns of one image."""
        raise NotImplementedError

    def apply_tensors(self, instances: Instances, context: TensorContext) -> Instances:
        """The same on tensor columns, in operations that a trace can record for any input."""
        raise NotImplementedError

    def summary(self, names: Mapping[int, str]) -> dict[str, str]:
        """A phrase for each key, for the tuner's "Chosen: ...".

        Args:
            names: The classes to mention, by label and the most important first.
        """
        return {key: f'{key} {value}' for key, value in self.describe(()).items()}

    def settings(self) -> dict[str, str]:
        """Values by key, which are equal for two stages that have the same effect."""
        return self.describe(())

    def unexportable(self) -> str | None:
        """Why these settings have no tensor form, if they have none."""
        return None

    def lost_in_stock_tta(self, merge_decays: bool) -> list[str]:
        """The options that mmdet's ``DetTTAModel`` would undo when it merges finished views.

        Args:
            merge_decays: Whether it merges by Soft-NMS.
        """
        return []

    def reported_labels(self, labels: np.ndarray) -> np.ndarray:
        """The label under which each of these classes is reported, or -1 for never. The tuner maps
        the ground truth by it."""
        return labels

    @property
    def indexes_by_label(self) -> bool:
        """Whether it has a table with an entry for each class, so that labels must be in range."""
        return False

    @property
    def uses_lower_scored_boxes(self) -> bool:
        """Whether a box with a lower score can change one with a higher score."""
        return False

    @property
    def moves_boxes(self) -> str | None:
        """The option by which it changes coordinates, if it does."""
        return None


def require_axis_aligned(instances: Instances, option: str) -> None:
    """Refuse rotated or other boxes, for an ``option`` that needs x1, y1, x2, y2."""
    width = instances.boxes.shape[1]
    if width != 4:
        raise OptionError(
            f'{option} needs upright boxes of 4 numbers, and these have {width}. '
            "They take only mmcv's nms types, such as 'nms_rotated', or a registered one"
        )


def pair_budget() -> np.ndarray:
    """A counter from which a kernel subtracts the pairs of boxes that it compares."""
    return np.array([MAX_PAIRS], np.int64)


def check_pair_budget(budget: np.ndarray) -> None:
    """Refuse the input if a kernel has stopped because it used up ``pair_budget``."""
    if budget[0] < 0:
        raise InputError(
            f'more than {MAX_PAIRS:,} pairs of overlapping boxes are past the limit: '
            'pass fewer boxes, with a higher score_thr or a lower nms_pre'
        )
