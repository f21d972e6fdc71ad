"""Reading annotation files."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from .entries import BOX_KEYS, columns, load
from .ids import Catalog, require_table

_EXPECTED = (
    'Annotations must be one COCO JSON file, with images, categories and annotations: convert VOC '
    'or YOLO labels first, or tune from a config whose data set reads them'
)
_NEGATIVE, _NOT_EXHAUSTIVE = 'neg_category_ids', 'not_exhaustive_category_ids'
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
    #: Only for federated labels, such as LVIS's: for each image, the categories of which every
    #: object is labelled. A detection of another category that matches nothing is not wrong.
    verified: list[np.ndarray] | None

    @property
    def image_count(self) -> int:
        return self.catalog.images.in_truth

    @property
    def class_names(self) -> list[str]:
        """A category without a name goes by its id."""
        ids = self.catalog.categories
        return [ids.names.get(n, str(ids.spellings[n])) for n in range(ids.in_truth)]


def read_truth(path: Path) -> Truth:
    """Read this first, and the result files with its ``catalog``.

    As in COCO's evaluation, annotations of an image or a category that is not listed are left out.
    """
    content, catalog = load(path, _EXPECTED), Catalog()
    for table in ('images', 'categories', 'annotations'):
        if type(content) is not dict or type(content.get(table)) is not list:
            raise InputError(f'{path}: not a COCO annotation file: it has no list of {table}')
    require_table(path, content['images'])
    for image in content['images']:
        if 'file_name' not in image and image.get('coco_url'):  # as in LVIS: .../val2017/139.jpg
            image['file_name'] = '/'.join(str(image['coco_url']).split('/')[-2:])
    for ids, table in ((catalog.images, 'images'), (catalog.categories, 'categories')):
        ids.declare(path, content[table])
        ids.fix_as_truth()
    entries = content['annotations']
    image_ids, category_ids, boxes = columns(path, entries, 'annotation', BOX_KEYS)
    images = catalog.images.number(path, image_ids)
    categories = catalog.categories.number(path, category_ids)
    for index in np.flatnonzero(~np.isfinite(boxes).all(1)):
        raise InputError(f'{path}: annotation {index + 1} has a bbox that is not finite')
    crowds = np.array([_is_crowd(path, entry.get('iscrowd')) for entry in entries], bool)
    listed = (images < catalog.images.in_truth) & (categories < catalog.categories.in_truth)
    if entries and not listed.any():
        raise InputError(f'{path}: no annotation has both a listed image and a listed category')
    images, categories, boxes, crowds = (f[listed] for f in (images, categories, boxes, crowds))
    verified = _verified(path, content['images'], catalog, images, categories)
    return Truth(path, catalog, images, categories, boxes, crowds, verified)


def _verified(
    path: Path, table: list[Any], catalog: Catalog, images: np.ndarray, categories: np.ndarray
) -> list[np.ndarray] | None:
    """As in lvis-api: an image's own and its negative categories, less the not exhaustive ones."""
    if not any(_NEGATIVE in row or row.get(_NOT_EXHAUSTIVE) for row in table):
        return None

    def numbers(row: dict[str, Any], key: str) -> set[int]:
        ids = row.get(key) or []
        if type(ids) is not list:
            raise InputError(f'{path}: {key} of image {row["id"]!r} is not a list of category ids')
        catalog.categories.require_valid(path, ids)
        return every.intersection(map(catalog.categories.find, ids))

    every = set(range(catalog.categories.in_truth))
    verified: list[set[int]] = [set() for _ in range(catalog.images.in_truth)]
    for image, category in zip(images.tolist(), categories.tolist()):
        verified[image].add(category)
    for image, row in zip(catalog.images.number(path, [row['id'] for row in table]), table):
        verified[image].update(numbers(row, _NEGATIVE) if _NEGATIVE in row else every)
        verified[image] -= numbers(row, _NOT_EXHAUSTIVE)
    return [np.array(sorted(own), np.int64) for own in verified]


def _is_crowd(path: Path, value: Any) -> bool:
    is_crowd = _IS_CROWD.get(str(value).strip().lower())
    if is_crowd is None:
        raise InputError(f'{path}: iscrowd is {value!r:.40}, not 0 or 1')
    return is_crowd
