"""Options that name classes or give a value for each."""

from __future__ import annotations

import math
import numbers
from typing import Callable, Mapping, TypeVar

import numpy as np

from . import values
from .values import is_sequence, refuse

T = TypeVar('T')


class Classes:
    """The classes that options may refer to, by index or by name.

    Args:
        count: The number of classes, or None if it is unknown.
        names: The unchecked ``class_names``.
        key: The name of ``names`` in error messages.
        open_ended: ``count`` covers only the labels in the current input, so options may refer to
            more classes.
    """

    def __init__(
        self,
        count: int | None,
        names: object = None,
        key: str = 'class_names',
        open_ended: bool = False,
    ) -> None:
        if names is not None:
            if not (is_sequence(names) and len(names) and all(isinstance(n, str) for n in names)):
                refuse(key, names, "give the data set's class names, as a list of strings")
            if count is not None and len(names) != count:
                refuse(key, names, f'it has {len(names)} names, but there are {count} classes')
            count = len(names)
        self.known_count, self.open_ended = count, open_ended
        self.indices: dict[str, list[int]] = {}
        for index, name in enumerate(() if names is None else names):
            self.indices.setdefault(str(name), []).append(index)

    def count(self, key: str, value: object) -> int:
        """The number of classes. If it is unknown, raise an error about ``key`` and ``value``."""
        if self.known_count is None:
            refuse(key, value, 'the number of classes is unknown: give class_names')
        return self.known_count

    def index(self, key: str, name: object) -> int:
        """The index of a class. A string of digits, as from ``--cfg-options``, is tried last."""
        if isinstance(name, str) and name in self.indices:
            if len(self.indices[name]) > 1:
                refuse(key, name, f'classes {self.indices[name]} share that name: use an index')
            return self.indices[name][0]
        if isinstance(name, str):
            if not (name.isascii() and name.isdigit() and len(name) < 19):
                if not self.indices:
                    refuse(key, name, 'to name classes, give class_names; or use class indices')
                refuse(key, name, f'not in class_names; {values.suggestion(name, self.indices)}')
            name = int(name)
        count = self.count(key, name)
        stop = math.inf if self.open_ended else count
        if not (isinstance(name, numbers.Integral) and values.is_number(name) and 0 <= name < stop):
            refuse(key, name, f'give a class name, or an index from 0 to {count - 1}')
        return int(name)

    def table(
        self, key: str, value: object, check: Callable[[str, object], T], default: T | None
    ) -> list[T]:
        """One checked entry for each class, or one entry if ``value`` is a single value.

        ``default`` is for the classes that a mapping omits. With None, omitting one is an error.
        """
        if is_sequence(value):
            count = self.count(key, value)
            if len(value) < count or (len(value) > count and not self.open_ended):
                refuse(key, value, f'it has {len(value)} entries, but there are {count} classes')
            return [check(f'{key}[{i}]', item) for i, item in enumerate(value)]
        if not isinstance(value, Mapping):
            return [check(key, value)]
        entries = values.section(key, value)
        if 'default' in entries:
            if 'default' in self.indices:
                refuse(key, value, "a class is named 'default': give a list instead")
            default = check(f'{key}.default', entries.pop('default'))
        table = [default] * self.count(key, value)
        # A later key wins, as it is the one that a child config or --cfg-options added.
        for name, item in entries.items():
            index, item = self.index(key, name), check(f'{key}.{name}', item)
            if index < len(table):
                table[index] = item
        if None in table:
            refuse(key, value, f"class {table.index(None)} has no value: add it, or a 'default'")
        return [entry for entry in table if entry is not None]

    def groups(self, key: str, value: object) -> np.ndarray:
        """The group of each class. A class that is in no group is a group of its own."""
        if not (is_sequence(value) and all(is_sequence(group) for group in value)):
            refuse(key, value, 'give a list of lists of classes')
        table, grouped = np.arange(self.count(key, value), dtype=np.int64), set()
        for group in value:
            members = [self.index(key, name) for name in group]
            for name, index in zip(group, members):
                if index in grouped:
                    refuse(key, value, f'class {name!r} is listed twice')
                grouped.add(index)
                table[index] = members[0]
        return table
