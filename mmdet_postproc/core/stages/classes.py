"""``postproc.merge_classes`` and ``postproc.keep_classes``: which classes a head reports."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Mapping, Sequence

import numpy as np

from ...errors import InputError
from ..config import values
from ..config.per_class import Classes
from ..instances import Instances
from .base import Context, Stage, StageConfig, TensorContext

if TYPE_CHECKING:
    from torch import Tensor

    from ..select import Outputs, Selected


@dataclass(frozen=True, eq=False)
class ClassFilter(Stage):
    """Merges classes into others, and then drops those that are not kept.

    A head runs ``filter_outputs`` before ``score_thr`` and ``nms_pre``, so that dropped classes
    take no slots. ``apply`` is for candidates that were selected elsewhere, as in a results file,
    and changes nothing in the head's own.
    """

    #: The members of each target class, without the target.
    merges: Mapping[int, tuple[int, ...]]
    #: In rising order. None keeps all classes.
    keep: tuple[int, ...] | None
    num_classes: int

    keys = ('merge_classes', 'keep_classes')

    @classmethod
    def parse(cls, config: StageConfig) -> ClassFilter | None:
        merge_key, given_merges = config.option('merge_classes')
        keep_key, given_keep = config.option('keep_classes')
        merges = _parse_merges(merge_key, given_merges, config.classes)
        keep = None
        if given_keep is not None:
            keep = _parse_keep(keep_key, given_keep, config.classes, merges)
        if not merges and (keep is None or len(keep) == config.classes.known_count):
            return None
        return cls(merges, keep, config.classes.count(merge_key, given_merges))

    def describe(self, names: Sequence[str]) -> dict[str, str]:
        def listed(labels: Sequence[int]) -> str:
            return ', '.join(names[label] if label < len(names) else str(label) for label in labels)

        merges = (
            f'{listed(self.merges[target])} into {listed([target])}' for target in self.merges
        )
        return {
            'merge_classes': '; '.join(merges) or 'none',
            'keep_classes': 'all' if self.keep is None else listed(self.keep),
        }

    @functools.cached_property
    def table(self) -> np.ndarray:
        """(num_classes,) the label under which each class is reported, or -1 if it is dropped."""
        table = np.arange(self.num_classes)
        for target, members in self.merges.items():
            table[list(members)] = target
        return table if self.keep is None else np.where(np.isin(table, self.keep), table, -1)

    @functools.cached_property
    def channel_labels(self) -> np.ndarray:
        """The label of each class channel that ``filter_outputs`` leaves."""
        return np.unique(self.table[self.table >= 0])

    def reported_labels(self, labels: np.ndarray) -> np.ndarray:
        return self.table[labels]

    def apply(self, instances: Instances, context: Context) -> Instances:
        if len(instances):
            self._require_classes(instances.labels.min(), instances.labels.max(), self.num_classes)
        labels = self.table[instances.labels]
        return instances.replace(labels=labels)[labels >= 0]

    def apply_tensors(self, instances: Instances, context: TensorContext) -> Instances:
        """A graph's candidates always come from ``filter_outputs``."""
        return instances

    def filter_outputs(self, outputs: Outputs) -> Outputs:
        """The outputs with one class channel for each of ``channel_labels``. It can be traced."""
        from ..tensor_ops.control import untraced

        if outputs.activation not in ('sigmoid', 'none'):  # a softmax needs all channels
            return outputs._replace(
                activation=lambda logits: self._merged(outputs.scores_of(logits), -1), classes=None
            )
        maps, by_label = [], outputs.by_label
        for index, level in enumerate(outputs.cls.levels):
            with untraced():
                anchors = int(outputs.anchors(index))
            grid = outputs.cls.grid(index, anchors)
            merged = self._merged(grid.permute(0, 2, 3, 1), 2)
            with untraced():
                channels = int(merged.shape[2])
            maps.append(merged.reshape(level.shape[0], anchors * channels, *level.shape[2:]))
        if by_label is not None:
            scores = grid.reshape_as(by_label[..., :1])
            by_label = self._boxes_of_best_members(by_label.detach(), scores)
        cls = outputs.cls._replace(levels=maps, window=slice(None))
        return outputs._replace(cls=cls, cls_channels=channels, by_label=by_label)

    def with_labels(self, selected: Selected) -> Selected:
        """What was selected from ``filter_outputs``, with labels in place of its channels."""
        places = selected.places.copy()
        places[:, 2] = self.channel_labels[places[:, 2]]
        return selected._replace(places=places)

    def _merged(self, scores: Tensor, dim: int) -> Tensor:
        import torch

        parts = []
        for start, length in self._runs(scores, dim):
            members = (scores.narrow(dim, member, 1) for member in self.merges.get(start, ()))
            parts.append(functools.reduce(torch.max, members, scores.narrow(dim, start, length)))
        return torch.cat(parts, dim)

    def _boxes_of_best_members(self, boxes: Tensor, scores: Tensor) -> Tensor:
        """An RoI head regresses a box for each class, and only the best class's box is reliable.

        Args:
            boxes: (batch, RoIs, classes, k).
            scores: (batch, RoIs, classes, 1).
        """
        import torch

        parts = []
        for start, length in self._runs(scores, 2):
            box, best = boxes.narrow(2, start, length), scores.narrow(2, start, length)
            for member in self.merges.get(start, ()):
                score = scores.narrow(2, member, 1)
                box = torch.where(score > best, boxes.narrow(2, member, 1), box)
                best = torch.max(score, best)
            parts.append(box)
        return torch.cat(parts, 2)

    def _runs(self, scores: Tensor, dim: int) -> list[tuple[int, int]]:
        """The start and length of each run of reported classes. A merge's target is a run of one.

        A head that takes its classes from a prompt may have fewer than ``num_classes``.
        """
        from ..tensor_ops.control import untraced

        with untraced():
            count = int(scores.shape[dim])
        named = [*self.merges, *map(max, self.merges.values()), *(self.keep or ())]
        self._require_classes(0, max(named), count)
        runs: list[tuple[int, int]] = []
        for label in self.channel_labels[self.channel_labels < count].tolist():
            is_next = bool(runs) and sum(runs[-1]) == label
            if is_next and label not in self.merges and label - 1 not in self.merges:
                runs[-1] = runs[-1][0], runs[-1][1] + 1
            else:
                runs.append((label, 1))
        return runs

    @staticmethod
    def _require_classes(lowest: int, highest: int, count: int) -> None:
        if lowest < 0 or highest >= count:
            raise InputError(
                f'keep_classes or merge_classes met class {lowest if lowest < 0 else highest}, '
                f'but the classes run from 0 to {count - 1}'
            )


def _indices(key: str, given: object, classes: Classes) -> set[int]:
    """``--cfg-options`` gives a list of one class as the class alone."""
    names = given if values.is_sequence(given) else [given]
    return {classes.index(key, name) for name in names}


def _parse_merges(key: str, given: object, classes: Classes) -> dict[int, tuple[int, ...]]:
    merges: dict[int, tuple[int, ...]] = {}
    # A later key wins, as it is the one that a child config or --cfg-options added.
    for name, listed in values.section(key, given).items():
        target = classes.index(key, name)
        members = set() if listed is None else _indices(f'{key}.{name}', listed, classes)
        merges[target] = tuple(sorted(members - {target}))
    merges = {target: merges[target] for target in sorted(merges) if merges[target]}
    used = set(merges)
    for labels in merges.values():
        if used.intersection(labels):
            twice = min(used.intersection(labels))
            values.refuse(key, given, f'class {twice} is in two merges: list it in only one')
        used.update(labels)
    return merges


def _parse_keep(
    key: str, given: object, classes: Classes, merges: Mapping[int, Sequence[int]]
) -> tuple[int, ...]:
    keep = _indices(key, given, classes)
    if not keep:
        values.refuse(key, given, 'give at least one class, or None to keep all')
    for target, members in merges.items():
        if target not in keep and keep.intersection(members):
            member = min(keep.intersection(members))
            values.refuse(key, given, f'class {member} is merged into class {target}: keep that')
        keep.difference_update(members)
    return tuple(sorted(keep))
