"""Reading and writing COCO's result files, and reading its annotation files."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError
from ..files import atomic_write
from .ids import Ids

#: Parsing takes about six times a file's size in memory.
MAX_FILE_BYTES = 2 * 2**30
_KEYS = ('image_id', 'category_id', 'bbox', 'score')
_NUMBERS = frozenset((int, float, str))  # str() is how many scripts get float32 into JSON
_ROWS_PER_WRITE = 50_000


class Results(NamedTuple):
    images: np.ndarray  # (n,) int64, numbered by Catalog.images
    categories: np.ndarray  # (n,) int64, numbered by Catalog.categories
    boxes: np.ndarray  # (n, 4) float64 x, y, width, height
    scores: np.ndarray  # (n,) float64


class Catalog:
    """The ids of all the files of one job."""

    def __init__(self) -> None:
        self.images, self.categories = Ids(), Ids()


def _load(path: Path) -> Any:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f'{path}: larger than the limit of {MAX_FILE_BYTES >> 30} GiB')
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f'{path}: not valid JSON: {error}') from None


def read_results(path: Path, catalog: Catalog) -> Results:
    entries = _load(path)
    if not isinstance(entries, list):
        is_truth = isinstance(entries, dict) and 'annotations' in entries
        hint = '; this looks like an annotation file, which goes after --ann' if is_truth else ''
        raise InputError(f'{path}: a result file is a JSON list of detections{hint}')
    for number, entry in enumerate(entries, 1):
        problem = _problem(entry)
        if problem:
            raise InputError(f'{path}: detection {number} {problem}')
    images, categories, boxes, scores = ([entry[key] for entry in entries] for key in _KEYS)
    results = Results(
        _numbered(path, 'image_id', catalog.images, images),
        _numbered(path, 'category_id', catalog.categories, categories),
        _floats(path, 'bbox', boxes).reshape(-1, 4),
        _floats(path, 'score', scores),
    )
    outside = np.isfinite(results.scores) & ((results.scores < 0) | (results.scores > 1.00001))
    for index in np.flatnonzero(outside):
        raise InputError(
            f'{path}: detection {index + 1} has the score {scores[index]}, not one from 0 to 1'
        )
    return results


def _problem(entry: Any) -> str | None:
    if type(entry) is not dict:
        return f'is {entry!r:.40}, not an object with {", ".join(_KEYS)}'
    for key in _KEYS:
        if key not in entry:
            return f'has no {key!r}'
    box, score = entry['bbox'], entry['score']
    if type(box) is not list or len(box) != 4 or not _NUMBERS.issuperset(map(type, box)):
        return f'has the bbox {box!r:.60}, not the four numbers x, y, width, height'
    if type(score) not in _NUMBERS:
        return f'has the score {score!r:.40}, not a number from 0 to 1'
    return None


def _numbered(path: Path, key: str, ids: Ids, values: list[Any]) -> np.ndarray:
    try:
        return ids.number(values)
    except ValueError as error:
        raise InputError(f'{path}: {key} {error}') from None


def _floats(path: Path, key: str, values: list[Any]) -> np.ndarray:
    try:
        return np.array(values, np.float64)
    except (OverflowError, ValueError) as error:
        raise InputError(f'{path}: a {key} is not a number: {error!s:.80}') from None


def read_truth(path: Path, catalog: Catalog) -> dict[str, Any]:
    """Read this first: its spelling of the ids is then the one that the output gets."""
    truth = _load(path)
    try:
        for table, key, ids in (
            ('images', 'image_id', catalog.images),
            ('categories', 'category_id', catalog.categories),
        ):
            for entries, name in ((truth[table], 'id'), (truth['annotations'], key)):
                numbers = _numbered(path, name, ids, [entry[name] for entry in entries])
                if name == 'id':
                    ids.fix()
                for entry, spelling in zip(entries, ids.spelled(numbers)):
                    entry[name] = spelling
    except (KeyError, TypeError) as error:
        raise InputError(
            f'{path}: not a COCO annotation file with images, categories and annotations '
            f'({type(error).__name__}: {error})'
        ) from None
    return truth


def write_results(path: Path, results: Results, catalog: Catalog) -> None:
    images, categories = (
        np.array([json.dumps(spelling) for spelling in ids.spellings], object)
        for ids in (catalog.images, catalog.categories)
    )
    line = '{"image_id":%s,"category_id":%s,"bbox":[%r,%r,%r,%r],"score":%.7g}'
    with atomic_write(path) as file:
        file.write(b'[')
        for start in range(0, len(results.scores), _ROWS_PER_WRITE):
            part = Results._make(field[start : start + _ROWS_PER_WRITE] for field in results)
            columns = (images[part.images], categories[part.categories], *part.boxes.T, part.scores)
            rows = zip(*(column.tolist() for column in columns))
            file.write(((',\n' if start else '') + ',\n'.join(map(line.__mod__, rows))).encode())
        file.write(b']\n')
