"""Running a ``test_cfg`` over the store, through the pipeline that the head runs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Callable, Dict, NamedTuple

import numpy as np

from ...core import pipeline
from ...core.config import values
from ...core.config.traits import UNLIMITED, HeadTraits
from ...core.instances import Instances
from ...core.options import Options, parse
from ...core.stages.fusion import Fusion
from ...core.stages.order import Stages
from ...errors import InputError
from ...runtime.common import CROWD, DIFFICULT, OBJECT
from .. import refinement
from ..collect.shards import Shard, Shards
from ..refinement import REFINED
from . import kernels
from .coco_rules import MATCH_IOU, CocoRules
from .kernels import OBJECTS

#: A ``test_cfg`` in plain values.
Setting = Dict[str, Any]

NO_IMAGE_SIZES = (
    "the store lacks the images' sizes. Delete it to collect them, unless the head is of mmdet 2 "
    'and selects its candidates by itself, which hides them'
)
# On COCO images with 50,000 candidates each, the best 1,000 give the same mAP as all of them.
_ENOUGH_CANDIDATES = 1000
_ENOUGH_FOR_AN_OBJECT, _ENOUGH_FOR_A_DETECTION = 15, 4
#: A config is changed for the sake of speed only if it has this many times more than enough.
_FAR_MORE = 4


def changed(setting: Mapping[str, Any], nms: Any = None, **postproc: Any) -> Setting:
    """A copy with another ``nms``, if given, and other keys of ``postproc``. None removes a key."""
    own = {**values.section('postproc', setting.get('postproc')), **postproc}
    own = {key: value for key, value in own.items() if postproc.get(key, True) is not None}
    result = {**setting, 'postproc': own, **({} if nms is None else {'nms': nms})}
    return {key: value for key, value in result.items() if key != 'postproc' or own}


def selects_by_fusion(options: Options) -> bool:
    """Whether another fusion would select other candidates than the store holds."""
    selection = options.selection
    ranks = selection.topk_on == 'fused' and selection.nms_pre != UNLIMITED
    return ranks or selection.threshold_on == 'fused'


class Outcome(NamedTuple):
    """How each detection of some images fared. ``kernels.match`` describes the last four."""

    images: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    hits: np.ndarray
    ignored: np.ndarray
    ious: np.ndarray
    ranks: np.ndarray

    def take(self, rows: np.ndarray) -> Outcome:
        return Outcome._make(field[rows] for field in self)

    def judged(self, weights: np.ndarray | None = None) -> Outcome:
        """Those that are right or wrong, in the images of a weight above 0."""
        rows = self.ious != kernels.IGNORED
        return self.take(rows if weights is None else rows & (weights[self.images] > 0))

    @staticmethod
    def joined(parts: Sequence[Outcome]) -> Outcome:
        return Outcome._make(map(np.concatenate, zip(*parts)))


class Trials:
    """The store's images under any setting that selects the candidates that it holds.

    ``start`` is the ``test_cfg`` with which they were collected, and ``traits`` are the head's.
    ``finished`` says that they are a detector's final detections, as a results file has them.
    ``copies`` has for each image the index of the first that is the same image.
    """

    def __init__(
        self,
        store: Shards,
        traits: HeadTraits,
        start: Mapping[str, Any],
        rules: CocoRules | None = None,
        finished: bool = False,
        copies: np.ndarray | None = None,
    ) -> None:
        self.start = dict(start)
        self.rules, self.finished = rules or CocoRules(), finished
        self.class_names = store.manifest.class_names
        self.images, self.classes = store.manifest.images, len(self.class_names)
        self.copies = np.arange(self.images) if copies is None else copies
        has_factor = store.shard(0).candidates[0].factors is not None
        self.traits = traits._replace(has_factor=has_factor, num_classes=self.classes)
        self.options = parse(self.start, self.traits)
        #: The label under which the config reports each class. Objects of -1 do not count.
        self.reported_labels = table = self.options.stages.reported_labels(self.classes)
        if (table != np.arange(self.classes)).any():
            store = store.mapped(lambda _, image: image.relabelled(table))
        self.store = store
        parts, candidates = [], 0
        #: Without them, it cannot be told where the border stops a corrected box.
        self.has_image_sizes = True
        #: The head multiplies the plugin's scores by others, so their scale is not ours to change.
        self.is_rescored = False
        for shard in store:
            is_object = shard.truth.kinds == OBJECT
            images = shard.first + _owners(shard.truth_starts)
            parts.append((images[is_object], shard.truth.labels[is_object], shard.order))
            candidates += sum(len(found.scores) for found in shard.candidates)
            self.has_image_sizes &= all(found.geometry.original_size for found in shard.candidates)
            later = [own.columns[REFINED] for own in shard.candidates if REFINED in own.columns]
            self.is_rescored |= any((each[:, 4] != 1).any() for each in later)
        #: The head's later layers have seen each candidate's box, and would have to see a new one.
        self.has_later_layers = bool(later)
        self.may_move_boxes = not (finished or later)
        self.object_images, self.object_labels, self.order = map(np.concatenate, zip(*parts))
        self.mean_candidates = candidates / self.images

        #: What the search's settings start from: no ``conf_thr``, and no more candidates than help.
        self.base = changed(self.start, conf_thr=None)
        self._narrow = _max_candidates(self.options.stages)
        enough = self._enough_candidates()
        if self._narrow == UNLIMITED and self.mean_candidates > _FAR_MORE * enough and not finished:
            self._narrow, self.base = enough, changed(self.base, max_candidates=enough)
        self._narrowed = store if self._narrow == UNLIMITED else store.narrowed(self._narrow)
        #: Called each time that all images have been run.
        self.after_pass: Callable[[], Any] = lambda: None

    def _enough_candidates(self) -> int:
        most_objects = int(np.bincount(self.object_images, minlength=1).max())
        cap = self.options.stages.limits.max_per_img
        for_detections = 0 if cap == UNLIMITED else _ENOUGH_FOR_A_DETECTION * cap
        return max(_ENOUGH_CANDIDATES, _ENOUGH_FOR_AN_OBJECT * most_objects, for_detections)

    def part(self, is_kept: np.ndarray) -> Trials:
        """Some of the images, in memory, for settings that start from ``base``."""
        images = (image for shard in self._narrowed for image in shard.images())
        shards = Shards.in_memory(list(itertools.compress(images, is_kept)), self.class_names)
        part = Trials(shards, self.traits, self.base, self.rules, self.finished)
        part.base, part.after_pass = self.base, self.after_pass
        return part

    def stages(self, setting: Mapping[str, Any]) -> Stages:
        options, own = parse(setting, self.traits), self.options
        refuses = selects_by_fusion(own) and options.stages.fusion != own.stages.fusion
        if refuses or options.selection != own.selection:
            values.refuse(
                'test_cfg',
                setting,
                'score_thr, nms_pre or the fusion that they test differs from the stored run',
            )
        if self.has_later_layers:
            refinement.require_unmoved(options.stages)
        if options.stages.box_correction is not None and not self.has_image_sizes:
            raise InputError(f'tune cannot follow box_correction: {NO_IMAGE_SIZES}')
        return options.stages

    def with_tables(self, setting: Setting, **tables: Sequence[Any]) -> Setting:
        """A value for each class comes with the names, so that ``check`` can tell a wrong order."""
        short = {key: own[0] if len(set(own)) == 1 else list(own) for key, own in tables.items()}
        names = values.section('postproc', setting.get('postproc')).get('class_names')
        if any(isinstance(own, list) for own in short.values()) and names is None:
            short['class_names'] = list(self.class_names)
        return changed(setting, **short)

    def shards(self, *stages: Stages) -> Shards:
        """The store, or a smaller one that gives the same detections under these stages."""
        is_narrow = all(_max_candidates(each) <= self._narrow for each in stages)
        return self._narrowed if is_narrow else self.store

    def detections(self, setting: Mapping[str, Any]) -> Iterator[Instances]:
        """What a real run with this ``test_cfg`` detects, image by image."""
        stages = self.stages(setting)
        for shard in self.store:
            yield from (refinement.run(found, stages, True) for found in shard.candidates)

    def outcome(self, setting: Setting, coco: bool = False) -> Outcome:
        return self.outcome_by_fold([setting], np.zeros(self.images, np.int64), coco)

    def outcome_by_fold(
        self, settings: Sequence[Setting], folds: np.ndarray, coco: bool = False
    ) -> Outcome:
        """Each image under the setting of its fold."""
        stages, parts = [self.stages(setting) for setting in settings], []
        for shard in self.shards(*stages):
            own = zip(shard.candidates, folds[shard.first : shard.first + len(shard.order)])
            found = [refinement.run(candidates, stages[fold], coco) for candidates, fold in own]
            parts.append(self.match(shard, found, coco)[0])
        self.after_pass()
        return Outcome.joined(parts)

    def outcomes(self, settings: Sequence[Setting], coco: bool = False) -> list[Outcome]:
        """Those of settings that differ only from suppression on. The stages before run once."""
        stages = [self.stages(setting) for setting in settings]
        later = [replace(each, fusion=Fusion(), consensus=None) for each in stages]
        parts: list[list[Outcome]] = [[] for _ in settings]
        for shard in self.shards(*stages):
            ready = [pipeline.run(found, stages[0], with_nms=False) for found in shard.candidates]
            for own, each in zip(parts, later):
                kept = [refinement.run(found, each, coco) for found in ready]
                own.append(self.match(shard, kept, coco)[0])
        for _ in settings:
            self.after_pass()
        return list(map(Outcome.joined, parts))

    def match(
        self, shard: Shard, found: Sequence[Instances], coco: bool = False
    ) -> tuple[Outcome, np.ndarray]:
        """The outcome, and which annotations were found at ``MATCH_IOU``.

        With ``coco`` it is as mmdet's COCO metric has it: at all its IoU levels, and a difficult
        object is a crowd.
        """
        if coco and self.rules.max_per_image is not None:
            best = (own[: self.rules.max_per_image] for own in found)
            # lvis-api also leaves out boxes without area.
            found = [own[(own.boxes[:, 2:] != own.boxes[:, :2]).all(1)] for own in best]
        columns = zip(*((own.boxes, own.scores, own.labels) for own in found))
        boxes, scores, labels = map(np.concatenate, columns)
        starts = np.cumsum([0, *(len(detections.scores) for detections in found)], dtype=np.int64)
        truth, levels = shard.truth, np.array([MATCH_IOU])
        if coco:
            kinds = np.where(truth.kinds == DIFFICULT, CROWD, truth.kinds)
            truth, levels = truth._replace(kinds=kinds), self.rules.levels
        *fared, taken = kernels.match(
            boxes, labels, starts, *truth, shard.truth_starts, levels, self.classes
        )
        return Outcome(shard.first + _owners(starts), labels, scores, *fared), taken & 1 > 0

    def objects(self, weights: np.ndarray | None = None) -> np.ndarray:
        """The number of objects of each class. ``weights`` say how often each image counts."""
        each = None if weights is None else weights[self.object_images]
        return np.bincount(self.object_labels, each, self.classes).astype(np.float64)

    def counts(self, outcome: Outcome, weights: np.ndarray | None = None) -> np.ndarray:
        """(classes, 4) counts."""
        weights = np.ones(self.images) if weights is None else weights
        counts = kernels.tally(outcome.labels, self.classes, outcome.ious, outcome.images, weights)
        counts[:, OBJECTS] = self.objects(weights)
        return counts

    def counts_from(
        self, thresholds: Any, outcome: Outcome, weights: np.ndarray | None = None
    ) -> np.ndarray:
        """(thresholds, classes, 4) counts, for rising values of ``conf_thr``.

        One run serves them all: a threshold for all classes only cuts the tail of each image's
        detections, and no detection's match depends on those after it.
        """
        weights = np.ones(self.images) if weights is None else weights
        passed = np.searchsorted(np.asarray(thresholds, np.float32), outcome.scores, 'right')
        bins, size = passed * self.classes + outcome.labels, (len(thresholds) + 1) * self.classes
        counts = kernels.tally(bins, size, outcome.ious, outcome.images, weights)
        counts = counts.reshape(-1, self.classes, 4)[:0:-1].cumsum(0)[::-1]
        counts[..., OBJECTS] = self.objects(weights)
        return counts


def _max_candidates(stages: Stages) -> int:
    return UNLIMITED if stages.max_candidates is None else stages.max_candidates.count


def _owners(starts: np.ndarray) -> np.ndarray:
    """For each row, the index of the run of rows that it is in."""
    return np.repeat(np.arange(len(starts) - 1, dtype=np.int32), np.diff(starts))
