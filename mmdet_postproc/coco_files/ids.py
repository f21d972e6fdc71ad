"""Image and category ids, which one tool writes as 42 and another as "42" or "000000000042"."""

from __future__ import annotations

from pathlib import Path, PureWindowsPath
from typing import Any, Sequence, Union

import numpy as np

from ..errors import InputError

#: An id as parsed from JSON.
Id = Union[int, float, str]


class Ids:
    """Maps the image or category ids of all files to consecutive numbers from 0.

    ``spellings`` holds each number's id as it is written to output files.
    """

    def __init__(self, key: str, name_key: str, hint: str) -> None:
        self.key, self._name_key, self._hint = key, name_key, hint
        self._numbers: dict[int | str, int] = {}
        self.spellings: list[int | str] = []
        #: The category names or image file names, by number, from any file.
        self.names: dict[int, str] = {}
        #: The numbers below this are the annotation file's.
        self.in_truth = 0

    def require_valid(self, path: Path, ids: Sequence[object]) -> None:
        if not set(map(type, ids)) <= {int, float, str}:
            invalid = next(value for value in ids if type(value) not in (int, float, str))
            raise InputError(
                f'{path}: {self.key} {invalid!r:.40} is not a whole number or a string'
            )
        for value in dict.fromkeys(ids):
            if isinstance(value, float) and not value.is_integer():
                raise InputError(f'{path}: {self.key} {value!r} is not a whole number')

    def find(self, value: Id) -> int | None:
        return self._numbers.get(canonical_id(value))

    def add(self, spelling: int | str, name: str) -> int:
        """Add an entry that only its name distinguishes from the others, and return its number."""
        self.spellings.append(spelling)
        self.names[len(self.spellings) - 1] = name
        return len(self.spellings) - 1

    def number(self, path: Path, ids: Sequence[Id]) -> np.ndarray:
        """The number of each id of one file. New ids are added."""
        self.require_valid(path, ids)
        numbers: dict[Id, int] = {}
        strings: dict[int, str] = {}
        for value in dict.fromkeys(ids):
            canonical = canonical_id(value)
            number = numbers[value] = self._numbers.setdefault(canonical, len(self.spellings))
            if number == len(self.spellings):
                self.spellings.append(value if isinstance(value, str) else canonical)
            if not isinstance(value, str):
                if number >= self.in_truth:  # prefer 42 to '42' in the output
                    self.spellings[number] = canonical
            elif value != canonical and strings.setdefault(number, value) != value:
                raise InputError(
                    f'{path}: {self.key} {strings[number]!r} and {value!r} '
                    'may or may not be the same id'
                )
        return np.fromiter(map(numbers.__getitem__, ids), np.int64, len(ids))

    def declare(self, path: Path, table: Any) -> None:
        """Register a file's images or categories. An id must have the same name in all files."""
        require_table(path, table)
        for number, row in zip(self.number(path, [row['id'] for row in table]).tolist(), table):
            if row.get(self._name_key) is not None:
                name = str(row[self._name_key])
                earlier = self.names.setdefault(number, name)
                if _base_name(earlier) != _base_name(name):
                    raise InputError(
                        f'{path}: {self.key} {row["id"]!r} is {name!r} here, but was {earlier!r} '
                        f'before. {self._hint}'
                    )

    def fix_as_truth(self) -> None:
        """Mark the ids so far as the annotation file's, and accept unique names as ids."""
        self.in_truth = len(self.spellings)
        numbers_by_name: dict[str, list[int]] = {}
        for number, name in self.names.items():
            numbers_by_name.setdefault(name, []).append(number)
        for name, (number, *others) in numbers_by_name.items():
            if not others:
                self._numbers.setdefault(name, number)


class Catalog:
    """The image and category ids of all files that one command reads."""

    def __init__(self) -> None:
        self.images = Ids('image_id', 'file_name', 'Give each image a unique id')
        self.categories = Ids('category_id', 'name', 'Remap the ids with --category-map')


def canonical_id(value: Id) -> int | str:
    """The canonical form of an id: 42, 42.0 and '042' all give 42."""
    if isinstance(value, str) and not (value.isascii() and value.isdigit() and len(value) < 100):
        return value
    return int(value)


def require_table(path: Path, table: object) -> None:
    if not (type(table) is list and all(type(row) is dict and 'id' in row for row in table)):
        raise InputError(f"{path}: images and categories must be lists of objects with an 'id'")


def _base_name(name: str) -> str:
    """The name without folders and in lower case, since tools differ in both."""
    return PureWindowsPath(name).name.casefold()
