"""The options that describe a result file's ids and box format."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple, Sequence

import numpy as np

from ..core.config.values import refuse
from ..errors import InputError
from .ids import Id, canonical_id

BOX_FORMATS = ('xywh', 'xyxy', 'cxcywh')
#: For ids that are positions in the annotation file's list of categories: the first position.
POSITIONS = {'0-based': 0, '1-based': 1}
CATEGORY_MAPS = (
    "0-based or 1-based (positions in the annotations' categories), an offset such as +1, "
    'pairs such as 0=3,1=car, or same'
)


class Conventions(NamedTuple):
    """How to read a result file. None means COCO's format, checked against the other files."""

    #: One of ``CATEGORY_MAPS``.
    category_map: str | None = None
    #: One of ``BOX_FORMATS``.
    box_format: str | None = None
    #: Each ``image_id`` is the stem of a file name, even if an annotated image has that id.
    match_by_stem: bool = False

    def checked(self) -> Conventions:
        """Validate the options and return ``self``."""
        if self.box_format not in (None, *BOX_FORMATS):
            refuse('--box-format', self.box_format, f'choose from {", ".join(BOX_FORMATS)}')
        rule = self.category_map
        if rule not in (None, 'same', *POSITIONS) and _offset(str(rule)) is None:
            _pairs(str(rule))
        return self


def as_xywh(boxes: np.ndarray, box_format: str | None) -> np.ndarray:
    """Convert (N, 4) boxes from one of ``BOX_FORMATS`` to x, y, width, height."""
    first, second = boxes[:, :2], boxes[:, 2:]
    with np.errstate(over='ignore', invalid='ignore'):  # the pipeline drops what is not finite
        if box_format == 'xyxy':
            return np.concatenate((first, second - first), 1)
        if box_format == 'cxcywh':
            return np.concatenate((first - second / 2, second), 1)
    return boxes


def mapped_category(value: Id, rule: str, categories: Sequence[Id]) -> Id | None:
    """The id that ``rule`` maps ``value`` to, or None if it is out of range.

    ``categories`` are the ids of the annotation file, in its order.
    """
    canonical, offset = canonical_id(value), _offset(rule)
    if rule in POSITIONS:
        position = canonical - POSITIONS[rule] if isinstance(canonical, int) else -1
        return categories[position] if 0 <= position < len(categories) else None
    if offset is not None:
        return canonical + offset if isinstance(canonical, int) else None
    return value if rule == 'same' else _pairs(rule).get(canonical, value)


def mapped_categories(
    path: Path, ids: Sequence[Id], rule: str, categories: Sequence[Id]
) -> list[Id]:
    """Apply ``rule`` to every id of the file at ``path``. Raises for an id that it cannot map."""
    if rule in POSITIONS and not categories:
        raise InputError(f"--category-map {rule} refers to the annotations' categories: give --ann")
    table = {}
    for value in dict.fromkeys(ids):
        new = mapped_category(value, rule, categories)
        if new is None:
            raise InputError(f'{path}: --category-map {rule} has no category for the id {value!r}')
        table[value] = new
    return [table[value] for value in ids]


def _offset(rule: str) -> int | None:
    return int(rule) if re.fullmatch(r'[+-][0-9]{1,9}', rule) else None


def _pairs(rule: str) -> dict[int | str, int | str]:
    pairs = [[side.strip() for side in pair.split('=')] for pair in rule.split(',')]
    if not all(len(pair) == 2 and all(pair) for pair in pairs):
        refuse('--category-map', rule, f'give {CATEGORY_MAPS}')
    return {_parse_id(old): _parse_id(new) for old, new in pairs}


def _parse_id(text: str) -> int | str:
    return int(text) if re.fullmatch(r'-[0-9]{1,9}', text) else canonical_id(text)
