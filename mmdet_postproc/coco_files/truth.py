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
class AnnotationFile:
    """The content of a COCO annotation file.

    Its images and categories are numbered from 0 in the file's order, and have the lowest numbers
    in ``catalog``.
    """

    path: Path
    catalog: Catalog
    images: np.ndarray  # (n,) int64
    categories: np.ndarray  # (n,) int64
    boxes: np.ndarray  # (n, 4) float64 x, y, width, height
    crowds: np.ndarray  # (n,) bool
    #: Only for federated labels, such as LVIS's: for each image, the categories of which every
    #: object is labelled. An unmatched detection of any other category is ignored.
    verified: list[np.ndarray] | None

    @property
    def image_count(self) -> int:
        return self.catalog.images.in_truth

    @property
    def class_names(self) -> list[str]:
        """The category names, with the id in place of a missing name."""
        ids = self.catalog.categories
        return [ids.names.get(n, str(ids.spellings[n])) for n in range(ids.in_truth)]


def read_truth(path: Path) -> AnnotationFile:
    """Read a COCO annotation file. Call it before reading result files with its ``catalog``.

    As in COCO's evaluation, annotations of an unlisted image or category are dropped.

    Args:
        path: The JSON file.

    Returns:
        The annotations, and a new ``Catalog`` of their ids.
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
    invalid = np.flatnonzero(~np.isfinite(boxes).all(1))
    if len(invalid):
        raise InputError(f'{path}: annotation {invalid[0] + 1} has a bbox that is not finite')
    crowds = np.array([_is_crowd(path, entry.get('iscrowd')) for entry in entries], bool)
    listed = (images < catalog.images.in_truth) & (categories < catalog.categories.in_truth)
    if entries and not listed.any():
        raise InputError(f'{path}: no annotation has both a listed image and a listed category')
    images, categories, boxes, crowds = (f[listed] for f in (images, categories, boxes, crowds))
    verified = _verified(path, content['images'], catalog, images, categories)
    return AnnotationFile(path, catalog, images, categories, boxes, crowds, verified)


def _verified(
    path: Path,
    table: list[dict[str, Any]],
    catalog: Catalog,
    images: np.ndarray,
    categories: np.ndarray,
) -> list[np.ndarray] | None:
    """As in lvis-api: an image's positive and negative categories, minus non-exhaustive ones."""
    if not any(_NEGATIVE in row or row.get(_NOT_EXHAUSTIVE) for row in table):
        return None

    def numbers(row: dict[str, Any], key: str) -> set[int]:
        ids = row.get(key) or []
        if type(ids) is not list:
            raise InputError(f'{path}: {key} of image {row["id"]!r} is not a list of category ids')
        catalog.categories.require_valid(path, ids)
        return all_categories.intersection(map(catalog.categories.find, ids))

    all_categories = set(range(catalog.categories.in_truth))
    verified: list[set[int]] = [set() for _ in range(catalog.images.in_truth)]
    for image, category in zip(images.tolist(), categories.tolist()):
        verified[image].add(category)
    for image, row in zip(catalog.images.number(path, [row['id'] for row in table]), table):
        verified[image].update(numbers(row, _NEGATIVE) if _NEGATIVE in row else all_categories)
        verified[image] -= numbers(row, _NOT_EXHAUSTIVE)
    return [np.array(sorted(category_set), np.int64) for category_set in verified]


def _is_crowd(path: Path, value: object) -> bool:
    is_crowd = _IS_CROWD.get(str(value).strip().lower())
    if is_crowd is None:
        raise InputError(f'{path}: iscrowd is {value!r:.40}, not 0 or 1')
    return is_crowd
