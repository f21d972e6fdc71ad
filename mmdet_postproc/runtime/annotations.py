"""The ground truth of each image of a COCO annotation file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .. import coco_files
from ..errors import InputError
from .common import CROWD, OBJECT, Truth
from .names import listed


def rows_by_image(images: np.ndarray, count: int) -> list[np.ndarray]:
    """The rows of each of the images 0 to ``count`` - 1, in their order."""
    order = np.argsort(images, kind='stable')
    return np.split(order, np.searchsorted(images[order], np.arange(1, count + 1)))[:count]


def truth_by_image(file: coco_files.Truth, labels: np.ndarray) -> list[Truth]:
    """``labels`` has one for each category of the file, or -1 to leave that category out."""
    own, kinds = labels[file.categories], np.where(file.crowds, CROWD, OBJECT).astype(np.int64)
    kept = (rows[own[rows] >= 0] for rows in rows_by_image(file.images, file.image_count))
    return [Truth(file.boxes[rows], own[rows], kinds[rows]) for rows in kept]


def coco_truths(
    path: str, classes: Sequence[str], image_ids: Sequence[Any]
) -> tuple[list[Truth], list[np.ndarray | None]]:
    """What mmdet's metric counts, which is more than its data set keeps for training.

    With it comes each image's ``Sample.verified``.
    """
    file = coco_files.read_truth(Path(path))
    labels = _labels(path, file.class_names, list(classes))
    truths = truth_by_image(file, labels)
    numbers = file.catalog.images.number(file.path, image_ids)
    return [truths[number] for number in numbers], _verified(file, labels, image_ids)


def lvis_verified(path: str, image_ids: Sequence[Any]) -> list[np.ndarray | None]:
    """``Sample.verified`` for an LVIS data set, whose labels count all the file's categories."""
    file = coco_files.read_truth(Path(path))
    return _verified(file, np.arange(len(file.class_names)), image_ids)


def _verified(
    file: coco_files.Truth, labels: np.ndarray, image_ids: Sequence[Any]
) -> list[np.ndarray | None]:
    if file.verified is None:
        return [None] * len(image_ids)
    own = (labels[file.verified[n]] for n in file.catalog.images.number(file.path, image_ids))
    return [each[each >= 0] for each in own]


def annotated_size(entry: Mapping[str, Any]) -> tuple[float, float] | None:
    """``Sample.size``, from what a data set knows of an image."""
    width, height = (float(entry.get(side) or 0) for side in ('width', 'height'))
    return (width, height) if width > 0 and height > 0 else None


def check_categories(path: str, coco: Any, classes: Sequence[str]) -> None:
    """For a data set that reads the annotations of a pycocotools ``COCO`` in a way of its own."""
    _labels(path, [entry['name'] for entry in coco.dataset['categories']], list(classes))


def _labels(path: str, categories: list[str], classes: list[str]) -> np.ndarray:
    """mmdet numbers the categories that it knows in the file's order, whatever their names.

    Going by name instead would be no safer: a model that was trained on such a file has learnt
    the file's order, and tools/test.py would score it in that order too.
    """
    is_known = np.array([name in classes for name in categories], bool)
    known = [name for name in categories if name in classes]
    only_lacks_the_last = is_known.all() and known == classes[: len(known)]
    if known != classes and not only_lacks_the_last:
        absent = [name for name in classes if name not in categories]
        cause = f'no category is named {listed(absent)}' if absent else 'their order differs'
        raise InputError(
            f"the data set's classes are {listed(classes)}, and {path} lists the categories "
            f'{listed(categories)}: {cause}. mmdet numbers them by their place in the file, so '
            "give both the same names, in the order of the model's labels"
        )
    return np.where(is_known, np.cumsum(is_known, dtype=np.int64) - 1, -1)
