"""Reading annotation files, and holding result files against them."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from .agreement import check_agreement
from .entries import BOX_KEYS, columns, load
from .ids import Catalog
from .results import Results

_IS_CROWD = {
    **dict.fromkeys(('0', '0.0', 'false', 'none', ''), False),
    **dict.fromkeys(('1', '1.0', 'true'), True),
}


@dataclass(frozen=True, eq=False)
class Truth:
    """The annotations of an annotation file. Its images and categories are numbered from 0 in the
    file's order, and have the lowest numbers of ``catalog``."""

    path: Path
    catalog: Catalog
    images: np.ndarray  # (n,) int64
    categories: np.ndarray  # (n,) int64
    boxes: np.ndarray  # (n, 4) float64 x, y, width, height
    crowds: np.ndarray  # (n,) bool

    @property
    def image_count(self) -> int:
        return self.catalog.images.in_truth

    @property
    def class_names(self) -> list[str]:
        """A category without a name goes by its id."""
        ids = self.catalog.categories
        return [ids.names.get(n, str(ids.spellings[n])) for n in range(ids.in_truth)]

    def as_coco(self) -> dict[str, Any]:
        """What ``coco_map`` needs of the file, with the ids as ``catalog`` spells them."""
        images, categories = self.catalog.images, self.catalog.categories
        fields = images.spelled(self.images), categories.spelled(self.categories)
        rows = zip(*(field.tolist() for field in (*fields, self.boxes, self.crowds)))
        return dict(
            images=[dict(id=name) for name in images.spellings[: images.in_truth]],
            categories=[dict(id=name) for name in categories.spellings[: categories.in_truth]],
            annotations=[dict(zip((*BOX_KEYS, 'iscrowd'), row)) for row in rows],
        )

    def check(self, path: Path, results: Results) -> None:
        """Refuse the results in ``path`` if they cannot be meant for these annotations."""
        strangers = results.images[results.images >= self.image_count]
        if len(strangers):
            spelling = self.catalog.images.spellings[strangers[0]]
            raise InputError(f'{path}: image {spelling!r} is not in {self.path}')
        if len(results.scores) and results.categories.min() >= self.catalog.categories.in_truth:
            raise InputError(f'{path}: none of its category ids is in {self.path}')
        blank = np.ones(len(self.images)), np.full(len(self.images), None)
        objects = Results(self.images, self.categories, self.boxes, *blank)
        check_agreement([(path, results), (self.path, objects)], self.catalog)


def read_truth(path: Path) -> Truth:
    """Read this first, and the result files with its ``catalog``.

    As in COCO's evaluation, annotations of an image or a category that is not listed are left out.
    """
    content, catalog = load(path), Catalog()
    for table in ('images', 'categories', 'annotations'):
        if type(content) is not dict or type(content.get(table)) is not list:
            raise InputError(f'{path}: not a COCO annotation file: it has no list of {table}')
    for ids, table in ((catalog.images, 'images'), (catalog.categories, 'categories')):
        ids.declare(path, content[table])
        ids.fix_as_truth()
    entries = content['annotations']
    images, categories, boxes = columns(path, entries, 'annotation', BOX_KEYS, catalog)
    for index in np.flatnonzero(~np.isfinite(boxes).all(1)):
        raise InputError(f'{path}: annotation {index + 1} has a bbox that is not finite')
    crowds = np.array([_is_crowd(path, entry.get('iscrowd')) for entry in entries], bool)
    listed = (images < catalog.images.in_truth) & (categories < catalog.categories.in_truth)
    if entries and not listed.any():
        raise InputError(f'{path}: no annotation has both a listed image and a listed category')
    return Truth(path, catalog, *(field[listed] for field in (images, categories, boxes, crowds)))


def _is_crowd(path: Path, value: Any) -> bool:
    is_crowd = _IS_CROWD.get(str(value).strip().lower())
    if is_crowd is None:
        raise InputError(f'{path}: iscrowd is {value!r:.40}, not 0 or 1')
    return is_crowd
