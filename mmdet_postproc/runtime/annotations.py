"""The ground truth of each image of a COCO annotation file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import coco_files
from ..coco_files.ids import Id
from ..errors import InputError
from .common import CROWD, OBJECT, Truth
from .names import listed

if TYPE_CHECKING:
    from pycocotools.coco import COCO


def rows_by_image(images: np.ndarray, count: int) -> list[np.ndarray]:
    """The row indices of each of the images 0 to ``count`` - 1, in ascending order."""
    order = np.argsort(images, kind='stable')
    return np.split(order, np.searchsorted(images[order], np.arange(1, count + 1)))[:count]


def truth_by_image(file: coco_files.AnnotationFile, labels: np.ndarray) -> list[Truth]:
    """Group the annotations by image. ``labels`` maps each category to a label, or -1 to drop."""
    row_labels = labels[file.categories]
    kinds = np.where(file.crowds, CROWD, OBJECT).astype(np.int64)
    kept = (rows[row_labels[rows] >= 0] for rows in rows_by_image(file.images, file.image_count))
    return [Truth(file.boxes[rows], row_labels[rows], kinds[rows]) for rows in kept]


def coco_truths(
    path: str, classes: Sequence[str], image_ids: Sequence[Id]
) -> tuple[list[Truth], list[np.ndarray | None]]:
    """The ground truth and ``Sample.verified`` of each image.

    They are read from the file, because mmdet's metric counts annotations that its data set drops.
    """
    file = coco_files.read_truth(Path(path))
    labels = _labels(path, file.class_names, list(classes))
    truths = truth_by_image(file, labels)
    numbers = file.catalog.images.number(file.path, image_ids)
    return [truths[number] for number in numbers], _verified(file, labels, image_ids)


def lvis_verified(path: str, image_ids: Sequence[Id]) -> list[np.ndarray | None]:
    """``Sample.verified`` for an LVIS data set, whose labels cover all the file's categories."""
    file = coco_files.read_truth(Path(path))
    return _verified(file, np.arange(len(file.class_names)), image_ids)


def _verified(
    file: coco_files.AnnotationFile, labels: np.ndarray, image_ids: Sequence[Id]
) -> list[np.ndarray | None]:
    if file.verified is None:
        return [None] * len(image_ids)
    numbers = file.catalog.images.number(file.path, image_ids)
    per_image = (labels[file.verified[number]] for number in numbers)
    return [verified[verified >= 0] for verified in per_image]


def annotated_size(entry: Mapping[str, Any]) -> tuple[float, float] | None:
    """The width and height in a data set's image entry, or None if it has none."""
    width, height = (float(entry.get(side) or 0) for side in ('width', 'height'))
    return (width, height) if width > 0 and height > 0 else None


def check_categories(path: str, coco: COCO, classes: Sequence[str]) -> None:
    """Validate the category order for a data set class that overrides annotation parsing."""
    _labels(path, [entry['name'] for entry in coco.dataset['categories']], list(classes))


def _labels(path: str, categories: list[str], classes: list[str]) -> np.ndarray:
    """The label of each category, or -1. Raises if the order differs from that of ``classes``.

    mmdet assigns labels in the file's order, not by name. Mapping by name here would be no safer: a
    model trained on such a file has learnt the file's order, and tools/test.py evaluates in that
    order too.
    """
    is_known = np.array([name in classes for name in categories], bool)
    known = [name for name in categories if name in classes]
    is_prefix = is_known.all() and known == classes[: len(known)]
    if known != classes and not is_prefix:
        absent = [name for name in classes if name not in categories]
        cause = f'no category is named {listed(absent)}' if absent else 'their order differs'
        raise InputError(
            f"the data set's classes are {listed(classes)}, and {path} lists the categories "
            f'{listed(categories)}: {cause}. mmdet numbers them by their position in the file, so '
            "give both the same names, in the order of the model's labels"
        )
    return np.where(is_known, np.cumsum(is_known, dtype=np.int64) - 1, -1)
