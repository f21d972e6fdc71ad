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
    "the store lacks the images' sizes. Delete it to collect them again. They are unavailable for "
    'an mmdet 2 head that selects its own candidates'
)
# On COCO images with 50,000 candidates each, the best 1,000 give the same mAP as all of them.
_ENOUGH_CANDIDATES = 1000
_ENOUGH_FOR_AN_OBJECT, _ENOUGH_FOR_A_DETECTION = 15, 4
#: ``max_candidates`` is added for speed only if images have this many times more than enough.
_EXCESS_FACTOR = 4


def changed(
    setting: Mapping[str, Any], nms: Mapping[str, object] | None = None, **postproc: object
) -> Setting:
    """Copy a setting with another ``nms``, if given, and other ``postproc`` keys.

    A value of None removes the key from ``postproc``.
    """
    merged = {**values.section('postproc', setting.get('postproc')), **postproc}
    merged = {key: value for key, value in merged.items() if postproc.get(key, True) is not None}
    result = {**setting, 'postproc': merged, **({} if nms is None else {'nms': nms})}
    return {key: value for key, value in result.items() if key != 'postproc' or merged}


def selects_by_fusion(options: Options) -> bool:
    """Whether candidate selection uses the fused score, so that the store depends on the fusion."""
    selection = options.selection
    ranks = selection.topk_on == 'fused' and selection.nms_pre != UNLIMITED
    return ranks or selection.threshold_on == 'fused'


class Outcome(NamedTuple):
    """The matching result of each detection. ``kernels.match`` describes the last four fields."""

    images: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    hits: np.ndarray
    ignored: np.ndarray
    ious: np.ndarray
    ranks: np.ndarray

    def take(self, rows: np.ndarray) -> Outcome:
        return Outcome._make(field[rows] for field in self)

    def evaluated(self, weights: np.ndarray | None = None) -> Outcome:
        """The true and false positives, optionally only in the images with a positive weight."""
        rows = self.ious != kernels.IGNORED
        return self.take(rows if weights is None else rows & (weights[self.images] > 0))

    @staticmethod
    def joined(parts: Sequence[Outcome]) -> Outcome:
        return Outcome._make(map(np.concatenate, zip(*parts)))


class Trials:
    """Evaluates settings on stored candidates, without running the network.

    A setting must select the same candidates as the stored run.

    Args:
        store: The candidates and the ground truth.
        traits: Those of the head that produced the candidates.
        start: The ``test_cfg`` of the stored run.
        rules: The parameters of mAP. The default is pycocotools'.
        finished: Whether the candidates are final detections, as in a results file.
        copies: (images,) for each image, the index of its first duplicate, or else its own.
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
        #: The label under which the config reports each class, or -1 if its objects are excluded.
        self.reported_labels = table = self.options.stages.reported_labels(self.classes)
        if (table != np.arange(self.classes)).any():
            store = store.mapped(lambda _, image: image.relabelled(table))
        self.store = store
        parts, candidates = [], 0
        #: ``box_correction`` needs them to clip boxes to the image.
        self.has_image_sizes = True
        #: The head multiplies the scores after the plugin, so their scale must not change.
        self.is_rescored = False
        for shard in store:
            is_object = shard.truth.kinds == OBJECT
            images = shard.first + _segment_ids(shard.truth_starts)
            parts.append((images[is_object], shard.truth.labels[is_object], shard.order))
            candidates += sum(len(image.scores) for image in shard.candidates)
            self.has_image_sizes &= all(image.geometry.original_size for image in shard.candidates)
            refined = [
                image.columns[REFINED] for image in shard.candidates if REFINED in image.columns
            ]
            self.is_rescored |= any((table[:, 4] != 1).any() for table in refined)
        #: The head refines each box after the plugin, which the store holds only for unmoved boxes.
        self.has_later_layers = bool(refined)
        self.may_move_boxes = not (finished or refined)
        self.object_images, self.object_labels, self.order = map(np.concatenate, zip(*parts))
        self.mean_candidates = candidates / self.images

        #: The basis of all searched settings: no ``conf_thr``, and ``max_candidates`` if needed.
        self.base = changed(self.start, conf_thr=None)
        self._candidate_limit = _max_candidates(self.options.stages)
        enough = self._enough_candidates()
        if (
            self._candidate_limit == UNLIMITED
            and self.mean_candidates > _EXCESS_FACTOR * enough
            and not finished
        ):
            self._candidate_limit, self.base = enough, changed(self.base, max_candidates=enough)
        self._narrowed = (
            store if self._candidate_limit == UNLIMITED else store.narrowed(self._candidate_limit)
        )
        #: Called after each pass over the images.
        self.after_pass: Callable[[], object] = lambda: None

    def _enough_candidates(self) -> int:
        max_objects = int(np.bincount(self.object_images, minlength=1).max())
        cap = self.options.stages.limits.max_per_img
        for_detections = 0 if cap == UNLIMITED else _ENOUGH_FOR_A_DETECTION * cap
        return max(_ENOUGH_CANDIDATES, _ENOUGH_FOR_AN_OBJECT * max_objects, for_detections)

    def part(self, is_kept: np.ndarray) -> Trials:
        """An in-memory subset of the images, for settings derived from ``base``."""
        images = (image for shard in self._narrowed for image in shard.images())
        shards = Shards.in_memory(list(itertools.compress(images, is_kept)), self.class_names)
        part = Trials(shards, self.traits, self.base, self.rules, self.finished)
        part.base, part.after_pass = self.base, self.after_pass
        return part

    def stages(self, setting: Mapping[str, Any]) -> Stages:
        """Parse a setting, and check that the store can evaluate it."""
        options, stored = parse(setting, self.traits), self.options
        changes_fusion = selects_by_fusion(stored) and options.stages.fusion != stored.stages.fusion
        if changes_fusion or options.selection != stored.selection:
            values.refuse(
                'test_cfg',
                setting,
                'score_thr, nms_pre or the fusion used for selection differs from the stored run',
            )
        if self.has_later_layers:
            refinement.require_unmoved(options.stages)
        if options.stages.box_correction is not None and not self.has_image_sizes:
            raise InputError(f'tune cannot evaluate box_correction: {NO_IMAGE_SIZES}')
        return options.stages

    def with_tables(self, setting: Setting, **tables: Sequence[object]) -> Setting:
        """Set per-class values, with ``class_names`` so that ``check`` can detect a wrong order."""
        short = {
            key: table[0] if len(set(table)) == 1 else list(table) for key, table in tables.items()
        }
        names = values.section('postproc', setting.get('postproc')).get('class_names')
        if any(isinstance(table, list) for table in short.values()) and names is None:
            short['class_names'] = list(self.class_names)
        return changed(setting, nms=None, **short)

    def shards(self, *stages: Stages) -> Shards:
        """The store, or a smaller one that gives the same detections under these stages."""
        is_narrow = all(_max_candidates(setting) <= self._candidate_limit for setting in stages)
        return self._narrowed if is_narrow else self.store

    def detections(self, setting: Mapping[str, Any]) -> Iterator[Instances]:
        """Yield the detections that a real run with this ``test_cfg`` would give.

        Args:
            setting: A ``test_cfg`` that selects the same candidates as the stored run.

        Yields:
            For each image, (n, 4) ``boxes`` as x1, y1, x2, y2, with (n,) ``scores`` and ``labels``.
        """
        stages = self.stages(setting)
        for shard in self.store:
            yield from (refinement.run(candidates, stages, True) for candidates in shard.candidates)

    def outcome(self, setting: Setting, coco: bool = False) -> Outcome:
        """Run and match a setting on all images. ``match`` describes ``coco``."""
        return self.outcome_by_fold([setting], np.zeros(self.images, np.int64), coco)

    def outcome_by_fold(
        self, settings: Sequence[Setting], folds: np.ndarray, coco: bool = False
    ) -> Outcome:
        """Each image under the setting of its fold."""
        stages, parts = [self.stages(setting) for setting in settings], []
        for shard in self.shards(*stages):
            pairs = zip(shard.candidates, folds[shard.first : shard.first + len(shard.order)])
            detections = [
                refinement.run(candidates, stages[fold], coco) for candidates, fold in pairs
            ]
            parts.append(self.match(shard, detections, coco)[0])
        self.after_pass()
        return Outcome.joined(parts)

    def outcomes(self, settings: Sequence[Setting], coco: bool = False) -> list[Outcome]:
        """The outcomes of settings that share all stages before suppression, which run once."""
        stages = [self.stages(setting) for setting in settings]
        remaining = [replace(variant, fusion=Fusion(), consensus=None) for variant in stages]
        parts: list[list[Outcome]] = [[] for _ in settings]
        for shard in self.shards(*stages):
            scored = [
                pipeline.run(candidates, stages[0], with_nms=False)
                for candidates in shard.candidates
            ]
            for outcomes, variant in zip(parts, remaining):
                kept = [refinement.run(candidates, variant, coco) for candidates in scored]
                outcomes.append(self.match(shard, kept, coco)[0])
        for _ in settings:
            self.after_pass()
        return list(map(Outcome.joined, parts))

    def match(
        self, shard: Shard, by_image: Sequence[Instances], coco: bool = False
    ) -> tuple[Outcome, np.ndarray]:
        """Match a shard's detections, and also return which annotations match at ``MATCH_IOU``.

        With ``coco``, follow mmdet's COCO metric: match at all its IoU thresholds, and treat
        difficult objects as crowds.
        """
        if coco and self.rules.max_per_image is not None:
            best = (image[: self.rules.max_per_image] for image in by_image)
            # lvis-api also drops boxes without area.
            by_image = [image[(image.boxes[:, 2:] != image.boxes[:, :2]).all(1)] for image in best]
        columns = zip(*((image.boxes, image.scores, image.labels) for image in by_image))
        boxes, scores, labels = map(np.concatenate, columns)
        starts = np.cumsum(
            [0, *(len(detections.scores) for detections in by_image)], dtype=np.int64
        )
        truth, levels = shard.truth, np.array([MATCH_IOU])
        if coco:
            kinds = np.where(truth.kinds == DIFFICULT, CROWD, truth.kinds)
            truth, levels = truth._replace(kinds=kinds), self.rules.levels
        *matches, taken = kernels.match(
            boxes, labels, starts, *truth, shard.truth_starts, levels, self.classes
        )
        return Outcome(shard.first + _segment_ids(starts), labels, scores, *matches), taken & 1 > 0

    def objects(self, weights: np.ndarray | None = None) -> np.ndarray:
        """The number of objects of each class. ``weights`` has one value for each image."""
        object_weights = None if weights is None else weights[self.object_images]
        return np.bincount(self.object_labels, object_weights, self.classes).astype(np.float64)

    def counts(self, outcome: Outcome, weights: np.ndarray | None = None) -> np.ndarray:
        """(classes, 4) counts."""
        weights = np.ones(self.images) if weights is None else weights
        counts = kernels.tally(outcome.labels, self.classes, outcome.ious, outcome.images, weights)
        counts[:, OBJECTS] = self.objects(weights)
        return counts

    def counts_from(
        self,
        thresholds: Sequence[float] | np.ndarray,
        outcome: Outcome,
        weights: np.ndarray | None = None,
    ) -> np.ndarray:
        """(thresholds, classes, 4) counts, for ascending values of ``conf_thr``.

        One run is enough: a threshold for all classes only cuts the tail of each image's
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


def _segment_ids(starts: np.ndarray) -> np.ndarray:
    """For each row, the index of its segment, given the start of each segment."""
    return np.repeat(np.arange(len(starts) - 1, dtype=np.int32), np.diff(starts))
