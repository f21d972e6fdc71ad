"""Reading and writing result files."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError
from ..files import atomic_write
from .conventions import Conventions, as_xywh, mapped_categories
from .entries import BOX_KEYS, columns, floats, load
from .ids import Catalog, canonical_id, require_table
from .images import number_images

_KEYS = (*BOX_KEYS, 'score')
_EXPECTED = f'A result file is one JSON list of detections, each with {", ".join(_KEYS)}'
_ROWS_PER_WRITE = 50_000


class Results(NamedTuple):
    """The detections of a result file, one row each."""

    images: np.ndarray  # (n,) int64, numbered by Catalog.images
    categories: np.ndarray  # (n,) int64, numbered by Catalog.categories
    boxes: np.ndarray  # (n, 4) float64 x, y, width, height
    scores: np.ndarray  # (n,) float64
    extras: np.ndarray  # (n,) objects: a dict of the other keys, such as segmentation, or None

    def take(self, rows: np.ndarray | slice) -> Results:
        return Results._make(field[rows] for field in self)

    def corners(self) -> np.ndarray:
        """The boxes as the pipeline takes them: float32 x1, y1, x2, y2."""
        starts, sizes = self.boxes[:, :2], self.boxes[:, 2:]
        with np.errstate(over='ignore', invalid='ignore'):  # the pipeline drops what is not finite
            return np.concatenate((starts, starts + sizes), 1).astype(np.float32)


def read_results(path: Path, catalog: Catalog, conventions: Conventions | None = None) -> Results:
    """Read a JSON list of detections, JSON lines, or a COCO dict whose annotations have scores.

    Args:
        path: The result file.
        catalog: The ids of the files read so far. This file's new ids are added.
        conventions: How to interpret the ids and boxes. The default is COCO's format.

    Returns:
        The detections, in the file's order.
    """
    rule, box_format, by_stem = conventions or Conventions()
    entries, image_table, category_table = _detections(path, load(path, _EXPECTED))
    image_ids, category_ids, boxes = columns(path, entries, 'detection', _KEYS)
    catalog.images.require_valid(path, image_ids)
    names = _file_names(path, entries, image_table, catalog)
    images = number_images(path, image_ids, names, catalog.images, by_stem)
    if rule is None:
        catalog.categories.declare(path, category_table)
    else:
        catalog.categories.require_valid(path, category_ids)
        listed = catalog.categories.spellings[: catalog.categories.in_truth]
        category_ids = mapped_categories(path, category_ids, rule, listed)
    categories, boxes = catalog.categories.number(path, category_ids), as_xywh(boxes, box_format)
    scores = floats(path, 'score', [entry['score'] for entry in entries])
    invalid = np.flatnonzero(np.isfinite(scores) & ((scores < 0) | (scores > 1.00001)))
    if len(invalid):
        index = invalid[0]
        raise InputError(
            f'{path}: detection {index + 1} has the score {scores[index]:g}, not one from 0 to 1'
        )
    extras = np.full(len(entries), None)
    for index, entry in enumerate(entries):
        if len(entry) > len(_KEYS):
            extras[index] = {key: value for key, value in entry.items() if key not in _KEYS}
    return Results(images, categories, boxes, scores, extras)


def _detections(path: Path, content: Any) -> tuple[list[Any], Any, Any]:
    """The detections, images and categories. Only a COCO dict lists the last two."""
    if type(content) is list:
        return content, [], []
    if type(content) is dict and 'bbox' in content:  # JSON lines with a single line
        return [content], [], []
    entries = content.get('annotations') if type(content) is dict else None
    if type(entries) is not list:
        raise InputError(f'{path}: not a result file. {_EXPECTED}')
    if entries and not any(type(entry) is dict and 'score' in entry for entry in entries):
        raise InputError(f'{path}: this is an annotation file without scores; it goes after --ann')
    return entries, content.get('images') or [], content.get('categories') or []


def _file_names(path: Path, entries: list[Any], table: Any, catalog: Catalog) -> list[str | None]:
    """Each detection's own ``file_name``, or that of its image in the file's list of images."""
    require_table(path, table)
    catalog.images.require_valid(path, [row['id'] for row in table])
    listed = {canonical_id(row['id']): row.get('file_name') for row in table}
    names = [entry.get('file_name') for entry in entries]
    if listed:
        names = [
            name or listed.get(canonical_id(entry['image_id']))
            for name, entry in zip(names, entries)
        ]
    return [str(name) if name else None for name in names]


def write_results(path: Path, results: Results, catalog: Catalog) -> None:
    """Write detections as a JSON list, atomically.

    Args:
        path: The file to write.
        results: The detections. All numbers must be finite.
        catalog: Maps the image and category numbers back to ids.
    """
    images, categories = (
        np.array([json.dumps(spelling) for spelling in ids.spellings], object)
        for ids in (catalog.images, catalog.categories)
    )
    line = '{"image_id":%s,"category_id":%s,"bbox":[%r,%r,%r,%r],"score":%r%s}'
    with atomic_write(path) as file:
        file.write(b'[')
        for start in range(0, len(results.scores), _ROWS_PER_WRITE):
            part = results.take(slice(start, start + _ROWS_PER_WRITE))
            fields = (images[part.images], categories[part.categories], *part.boxes.T, part.scores)
            extras = [',' + json.dumps(extra)[1:-1] if extra else '' for extra in part.extras]
            rows = zip(*(field.tolist() for field in fields), extras)
            file.write(((',\n' if start else '') + ',\n'.join(map(line.__mod__, rows))).encode())
        file.write(b']\n')
