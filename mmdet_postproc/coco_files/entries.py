"""JSON parsing and validation shared by result files and annotation files."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Sequence

import numpy as np

from ..errors import InputError
from .ids import Id

#: Parsing takes about six times a file's size in memory.
MAX_FILE_BYTES = 2 * 2**30
BOX_KEYS = ('image_id', 'category_id', 'bbox')
_NUMBERS = frozenset((int, float, str))  # str() is how many scripts get float32 into JSON
#: The magic bytes of other formats, and the error message for each.
_NOT_JSON = {
    b'\x80': 'a pickle, such as tools/test.py --out writes. Loading one can run code, so give '
    'JSON: run tools/test.py with --cfg-options test_evaluator.outfile_prefix=NAME (mmdet 3), or '
    'with --format-only --eval-options jsonfile_prefix=NAME (mmdet 2), and use NAME.bbox.json',
    b'\x1f\x8b': 'compressed with gzip: unpack it first',
    b'PK\x03\x04': 'a zip archive or a checkpoint, not JSON',
}


def load(path: Path, expected: str) -> Any:
    """The content of a JSON file. JSON lines give a list. Errors end with ``expected``."""
    if path.is_dir():
        raise InputError(f'{path} is a folder. {expected}')
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f'{path}: larger than the limit of {MAX_FILE_BYTES >> 30} GiB')
    data = path.read_bytes()
    for start, description in _NOT_JSON.items():
        if data.startswith(start):
            raise InputError(f'{path}: this is {description}')
    try:
        return _parsed(data)
    except UnicodeDecodeError as error:
        raise InputError(f'{path}: byte {error.start} is not text: save it as UTF-8 JSON') from None
    except (ValueError, RecursionError) as error:
        raise InputError(f'{path}: not valid JSON: {error}. {expected}') from None


def _parsed(data: bytes) -> object:
    try:
        return json.loads(data)
    except json.JSONDecodeError as error:
        if error.msg != 'Extra data':
            raise
        text = error.doc
    entries: list[object] = []
    for number, line in enumerate(text.split('\n'), 1):
        try:
            value = json.loads(line) if line.strip() else []
        except json.JSONDecodeError as error:
            raise ValueError(f'{error.msg}: line {number} column {error.colno}') from None
        entries += value if type(value) is list else [value]
    return entries


def columns(
    path: Path, entries: list[Any], description: str, keys: Sequence[str]
) -> tuple[list[Id], list[Id], np.ndarray]:
    """The image ids, category ids and boxes of entries that must all have ``keys``."""
    for number, entry in enumerate(entries, 1):
        problem = _validation_error(entry, keys)
        if problem:
            raise InputError(f'{path}: {description} {number} {problem}')
    images, categories, boxes = ([entry[key] for entry in entries] for key in BOX_KEYS)
    return images, categories, floats(path, 'bbox', boxes).reshape(-1, 4)


def floats(path: Path, key: str, values: Sequence[object]) -> np.ndarray:
    try:
        return np.array(values, np.float64)
    except (OverflowError, ValueError) as error:
        raise InputError(f'{path}: a {key} is not a number: {error!s:.80}') from None


def _validation_error(entry: object, keys: Sequence[str]) -> str | None:
    if type(entry) is not dict:
        return f'is {entry!r:.40}, not an object with {", ".join(keys)}'
    for key in keys:
        if key not in entry:
            return f'has no {key!r}; it needs {", ".join(keys)}, and has {", ".join(entry):.80}'
    box = entry['bbox']
    if type(box) is not list or len(box) != 4 or not _NUMBERS.issuperset(map(type, box)):
        return f'has the bbox {box!r:.60}, not the four numbers x, y, width, height'
    if 'score' in keys and type(entry['score']) not in _NUMBERS:
        return f'has the score {entry["score"]!r:.40}, not a number from 0 to 1'
    return None
