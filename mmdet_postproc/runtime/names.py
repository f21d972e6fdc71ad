"""Holding the lists of class names that a config and a checkpoint have against each other."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from ..errors import InputError

_MOST_LISTED = 12


def listed(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_LISTED
    return ', '.join(map(repr, names[:_MOST_LISTED])) + f' and {rest} more' * (rest > 0)


def require_writable(names: Sequence[str], source: str) -> None:
    """Neither a Python file nor a CSV file can hold a NUL."""
    for name in names:
        if '\0' in name:
            raise InputError(
                f'the class name {name!r} in {source} has a NUL character: names are plain text'
            )


def agreed_names(lists: Mapping[str, Sequence[str] | None], count: int | None) -> list[str]:
    """The first of the lists that has ``count`` names, if no two give one name different labels.

    The keys say whose each list is. A name that only one list has is taken for another spelling,
    as 'motorbike' is of 'motorcycle'. A list of another length is left over from another model.
    """
    fitting = {
        owner: list(map(str, names))
        for owner, names in lists.items()
        if names is not None and len(names) == count
    }
    for (one, first), (other, second) in itertools.combinations(fitting.items(), 2):
        bare = list(map(_bare, second))
        for label, name in enumerate(map(_bare, first)):
            if name != bare[label] and name in bare:
                raise InputError(
                    f'{first[label]!r} is class {label} in {one} ({listed(first)}), but class '
                    f'{bare.index(name)} in {other} ({listed(second)}). List them in the order '
                    'in which the model was trained'
                )
    return next(iter(fitting.values()), [])


def _bare(name: str) -> str:
    return ' '.join(name.replace('_', ' ').casefold().split())
