"""Tuning on a COCO result file instead of a network: its detections are the candidates."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ... import coco_files
from ...coco_files.gaps import require_small_gap
from ...core.config.traits import HeadTraits
from ...core.instances import Instances
from ...core.options import parse
from ...runtime.annotations import rows_by_image, truth_by_image
from ..score.coco_rules import LVIS_RULES, MATCH_IOU, CocoRules
from ..score.kernels import covered
from ..score.trials import Setting, Trials
from .shards import SELECTED, UNSEEN, Image, Shards, first_equal, ranks_by_id


def candidates_by_image(
    results: coco_files.Results, images: int, classes: int
) -> Iterator[tuple[np.ndarray, Instances]]:
    """Each image's rows of the first ``classes`` categories, and those rows as candidates."""
    candidates = Instances(results.corners(), results.scores.astype(np.float32), results.categories)
    for rows in rows_by_image(results.images, images):
        rows = rows[results.categories[rows] < classes]
        yield rows, candidates[rows]


def shards_of(
    results: coco_files.Results,
    truth: coco_files.AnnotationFile,
    kept: Sequence[int] | None,
    reported: np.ndarray,
) -> Shards:
    """In-memory shards of the ``kept`` images, or of all.

    As in COCO's evaluation, detections of a category that is not annotated are dropped.
    ``reported`` is ``Stages.reported_labels``.
    """
    names, images = truth.class_names, []
    order = ranks_by_id(truth.catalog.images.spellings[: truth.image_count])
    per_image = [image for _, image in candidates_by_image(results, truth.image_count, len(names))]
    truths = truth_by_image(truth, np.arange(len(names)))
    for index in range(truth.image_count) if kept is None else kept:
        candidates, image_truth = per_image[index], truths[index]
        labels, truth_labels = reported[candidates.labels], reported[image_truth.labels]
        is_covered = covered(candidates.boxes, labels, image_truth.boxes, truth_labels, MATCH_IOU)
        image = Image(candidates, image_truth, np.where(is_covered, SELECTED, UNSEEN), order[index])
        images.append(image.federated(truth.verified[index] if truth.verified else None))
    return Shards.in_memory(images, names)


def trials_of(
    results: coco_files.Results,
    truth: coco_files.AnnotationFile,
    kept: Sequence[int] | None = None,
    postproc: Mapping[str, object] | None = None,
) -> Trials:
    """Build ``Trials`` that start from the keys in ``postproc``, if any.

    Images with equal detections and annotations count as duplicates.
    """
    start: Setting = dict(nms=None)
    if postproc:
        start['postproc'] = dict(postproc, class_names=list(truth.class_names))
    reported = parse(start, HeadTraits()).stages.reported_labels(len(truth.class_names))
    shards = shards_of(results, truth, kept, reported)
    contents = (
        [array.tobytes() for array in (*image.candidates.columns.values(), *image.truth)]
        for shard in shards
        for image in shard.images()
    )
    # Images with no detections and no annotations are distinct backgrounds, not duplicates.
    copies = first_equal(
        tuple(content) if any(content) else index for index, content in enumerate(contents)
    )
    rules = CocoRules() if truth.verified is None else LVIS_RULES
    return Trials(shards, HeadTraits(), start, rules, finished=True, copies=copies)


def scored_images(
    file: coco_files.ResultFile, truth: coco_files.AnnotationFile, missing_images: str | None
) -> list[int]:
    """The images to evaluate on. ``missing_images`` is one of ``MISSING_IMAGES``, or None."""
    if missing_images == 'skip':
        return np.unique(file.results.images).tolist()
    if missing_images is None:
        with_objects = np.unique(truth.images[~truth.crowds])
        missing = len(np.setdiff1d(with_objects, file.results.images))
        require_small_gap(file.path, missing, len(with_objects), 'that have objects')
    return list(range(truth.image_count))
