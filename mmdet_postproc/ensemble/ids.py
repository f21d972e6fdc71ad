"""Image and category ids, which one tool writes as 42 and another as "42" or "000000000042"."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np


class Ids:
    """Numbers the ids of all files alike, and remembers how to spell each."""

    def __init__(self) -> None:
        self._numbers: dict[int | str, int] = {}
        self.spellings: list[int | str] = []
        self._fixed = 0

    def number(self, ids: Sequence[Any]) -> np.ndarray:
        """The number of each id of one file. Raises ``ValueError`` for an unusable id."""
        if not set(map(type, ids)) <= {int, float, str}:
            odd = next(value for value in ids if type(value) not in (int, float, str))
            raise ValueError(f'{odd!r:.40} is not a whole number or a string')
        own: dict[Any, int] = {}
        strings: dict[int, str] = {}
        for value in dict.fromkeys(ids):
            key = _meaning(value)
            number = own[value] = self._numbers.setdefault(key, len(self.spellings))
            if number == len(self.spellings):
                self.spellings.append(value)
            if not isinstance(value, str):
                if number >= self._fixed:
                    self.spellings[number] = key
            elif strings.setdefault(number, value) != value:
                raise ValueError(f'{strings[number]!r} and {value!r} may or may not be the same id')
        return np.fromiter(map(own.__getitem__, ids), np.int64, len(ids))

    def fix(self) -> None:
        """Keep the spellings so far. Otherwise a number wins over a string of its digits."""
        self._fixed = len(self.spellings)

    def is_fixed(self, numbers: np.ndarray) -> np.ndarray:
        return numbers < self._fixed

    def spelled(self, numbers: np.ndarray) -> np.ndarray:
        return np.array(self.spellings, object)[numbers]


def _meaning(value: float | str) -> int | str:
    if isinstance(value, str):
        return int(value) if value.isascii() and value.isdigit() else value
    if isinstance(value, float) and not value.is_integer():
        raise ValueError(f'{value!r} is not a whole number')
    return int(value)
