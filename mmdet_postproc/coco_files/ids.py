"""Image and category ids, which one tool writes as 42 and another as "42" or "000000000042"."""

from __future__ import annotations

from pathlib import Path, PureWindowsPath
from typing import Any, Sequence, Union

import numpy as np

from ..errors import InputError

#: As JSON gives it.
Id = Union[int, float, str]


class Ids:
    """Numbers the ids of all files alike, from 0 up, and remembers how to spell each."""

    def __init__(self, key: str, name_key: str, remedy: str) -> None:
        self.key, self._name_key, self._remedy = key, name_key, remedy
        self._numbers: dict[int | str, int] = {}
        self.spellings: list[int | str] = []
        #: The category names or image file names, by number, that any file gave.
        self.names: dict[int, str] = {}
        #: The numbers below this are the annotation file's.
        self.in_truth = 0

    def require_valid(self, path: Path, ids: Sequence[Any]) -> None:
        if not set(map(type, ids)) <= {int, float, str}:
            odd = next(value for value in ids if type(value) not in (int, float, str))
            raise InputError(f'{path}: {self.key} {odd!r:.40} is not a whole number or a string')
        for value in dict.fromkeys(ids):
            if isinstance(value, float) and not value.is_integer():
                raise InputError(f'{path}: {self.key} {value!r} is not a whole number')

    def find(self, value: Id) -> int | None:
        return self._numbers.get(id_meaning(value))

    def add(self, spelling: int | str, name: str) -> int:
        """A number for something that only its name tells from the others."""
        self.spellings.append(spelling)
        self.names[len(self.spellings) - 1] = name
        return len(self.spellings) - 1

    def number(self, path: Path, ids: Sequence[Any]) -> np.ndarray:
        """The number of each id of one file."""
        self.require_valid(path, ids)
        own: dict[Any, int] = {}
        strings: dict[int, str] = {}
        for value in dict.fromkeys(ids):
            meaning = id_meaning(value)
            number = own[value] = self._numbers.setdefault(meaning, len(self.spellings))
            if number == len(self.spellings):
                self.spellings.append(value)
            if not isinstance(value, str):
                if number >= self.in_truth:  # a number wins over a string of its digits
                    self.spellings[number] = meaning
            elif value != meaning and strings.setdefault(number, value) != value:
                raise InputError(
                    f'{path}: {self.key} {strings[number]!r} and {value!r} '
                    'may or may not be the same id'
                )
        return np.fromiter(map(own.__getitem__, ids), np.int64, len(ids))

    def declare(self, path: Path, table: Any) -> None:
        """Take in a file's list of images or categories. An id must mean the same in all files."""
        require_table(path, table)
        for number, row in zip(self.number(path, [row['id'] for row in table]).tolist(), table):
            if row.get(self._name_key) is not None:
                name = str(row[self._name_key])
                earlier = self.names.setdefault(number, name)
                if _bare(earlier) != _bare(name):
                    raise InputError(
                        f'{path}: {self.key} {row["id"]!r} is {name!r} here, but was {earlier!r} '
                        f'before. {self._remedy}'
                    )

    def fix_as_truth(self) -> None:
        """Keep the spellings so far, and let a name that only one id has stand for that id."""
        self.in_truth = len(self.spellings)
        owners: dict[str, list[int]] = {}
        for number, name in self.names.items():
            owners.setdefault(name, []).append(number)
        for name, (number, *others) in owners.items():
            if not others:
                self._numbers.setdefault(name, number)

    def spelled(self, numbers: np.ndarray) -> np.ndarray:
        return np.array(self.spellings, object)[numbers]


class Catalog:
    """The ids of all the files of one job."""

    def __init__(self) -> None:
        self.images = Ids('image_id', 'file_name', 'Give each image an id of its own')
        self.categories = Ids('category_id', 'name', 'Remap the ids with --category-map')


def id_meaning(value: Id) -> int | str:
    """What all spellings of an id have in common."""
    if isinstance(value, str) and not (value.isascii() and value.isdigit() and len(value) < 100):
        return value
    return int(value)


def require_table(path: Path, table: Any) -> None:
    if not (type(table) is list and all(type(row) is dict and 'id' in row for row in table)):
        raise InputError(f"{path}: images and categories must be lists of objects with an 'id'")


def _bare(name: str) -> str:
    """Without the folder and the case, in which tools differ."""
    return PureWindowsPath(name).name.casefold()
