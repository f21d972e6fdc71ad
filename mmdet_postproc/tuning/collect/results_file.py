"""A COCO results file in the place of the network: its detections are the candidates."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ... import coco_files
from ...core.candidates import Candidates
from ...runtime.annotations import rows_by_image, truth_by_image
from ..score.coco_rules import MATCH_IOU
from ..score.kernels import covered
from .shards import SELECTED, UNSEEN, Image, Shards, ranks_by_id


def candidates_by_image(
    results: coco_files.Results, images: int, classes: int
) -> Iterator[tuple[np.ndarray, Candidates]]:
    """Each image's rows of the first ``classes`` categories, and those rows as candidates."""
    whole = Candidates(results.corners(), results.scores.astype(np.float32), results.categories)
    for rows in rows_by_image(results.images, images):
        rows = rows[results.categories[rows] < classes]
        yield rows, whole.take(rows)


def shards_of(results: coco_files.Results, truth: coco_files.Truth) -> Shards:
    """As in COCO's evaluation, detections of a category that the truth lacks are left out."""
    names, images = truth.class_names, []
    order = ranks_by_id(truth.catalog.images.spellings[: truth.image_count])
    found = candidates_by_image(results, truth.image_count, len(names))
    for (_, own), known, rank in zip(found, truth_by_image(truth, np.arange(len(names))), order):
        near = covered(own.boxes, own.labels, known.boxes, known.labels, MATCH_IOU)
        images.append(Image(own, known, np.where(near, SELECTED, UNSEEN), rank))
    return Shards.in_memory(images, names)


def categories_of(truth: coco_files.Truth) -> dict[str, Any]:
    """What ``apply`` needs to give another file's categories the same labels."""
    ids, names = truth.catalog.categories.spellings, truth.class_names
    tuned = [dict(id=each, name=name) for each, name in zip(ids, names)]
    return dict(categories=tuned, untuned_categories=ids[len(names) :])
