"""Image and category ids, which one tool writes as 42 and another as "42" or "000000000042"."""

from __future__ import annotations

from pathlib import Path, PureWindowsPath
from typing import Any, Sequence

import numpy as np

from ..errors import InputError


class Ids:
    """Numbers the ids of all files alike, from 0 up, and remembers how to spell each."""

    def __init__(self, key: str, name_key: str) -> None:
        self.key, self._name_key = key, name_key
        self._numbers: dict[int | str, int] = {}
        self.spellings: list[int | str] = []
        #: The category names or image file names, by number, that any file gave.
        self.names: dict[int, str] = {}
        #: The numbers below this are the annotation file's.
        self.in_truth = 0

    def number(self, path: Path, ids: Sequence[Any]) -> np.ndarray:
        """The number of each id of one file."""
        if not set(map(type, ids)) <= {int, float, str}:
            odd = next(value for value in ids if type(value) not in (int, float, str))
            raise InputError(f'{path}: {self.key} {odd!r:.40} is not a whole number or a string')
        own: dict[Any, int] = {}
        strings: dict[int, str] = {}
        for value in dict.fromkeys(ids):
            if isinstance(value, float) and not value.is_integer():
                raise InputError(f'{path}: {self.key} {value!r} is not a whole number')
            is_text = isinstance(value, str) and not _is_digits(value)
            meaning = value if is_text else int(value)
            number = own[value] = self._numbers.setdefault(meaning, len(self.spellings))
            if number == len(self.spellings):
                self.spellings.append(value)
            if not isinstance(value, str):
                if number >= self.in_truth:  # a number wins over a string of its digits
                    self.spellings[number] = meaning
            elif not is_text and strings.setdefault(number, value) != value:
                raise InputError(
                    f'{path}: {self.key} {strings[number]!r} and {value!r} '
                    'may or may not be the same id'
                )
        return np.fromiter(map(own.__getitem__, ids), np.int64, len(ids))

    def declare(self, path: Path, table: Any) -> None:
        """Take in a file's list of images or categories. An id must mean the same in all files."""
        if not (type(table) is list and all(type(row) is dict and 'id' in row for row in table)):
            raise InputError(f"{path}: images and categories must be lists of objects with an 'id'")
        for number, row in zip(self.number(path, [row['id'] for row in table]).tolist(), table):
            if row.get(self._name_key) is not None:
                name = str(row[self._name_key])
                earlier = self.names.setdefault(number, name)
                if _bare(earlier) != _bare(name):
                    raise InputError(
                        f'{path}: {self.key} {row["id"]!r} is {name!r} here, but was {earlier!r} '
                        'before. Write all files with the ids of one annotation file'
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
        self.images, self.categories = Ids('image_id', 'file_name'), Ids('category_id', 'name')


def _is_digits(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 100


def _bare(name: str) -> str:
    """Without the folder and the case, in which tools differ."""
    return PureWindowsPath(name).name.casefold()
