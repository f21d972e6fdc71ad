"""Checking that the class names of a config, a data set and a checkpoint agree."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from ..errors import InputError

_MAX_LISTED = 12


def listed(names: Sequence[str]) -> str:
    """The names for a message, truncated if there are many."""
    text = ', '.join(map(repr, names[:_MAX_LISTED]))
    omitted = len(names) - _MAX_LISTED
    return f'{text} and {omitted} more' if omitted > 0 else text


def require_writable(names: Sequence[str], source: str) -> None:
    """Reject a name with a NUL character, which Python and CSV files cannot hold."""
    for name in names:
        if '\0' in name:
            raise InputError(f'the class name {name!r} in {source} has a NUL character: remove it')


def agreed_names(lists: Mapping[str, Sequence[str] | None], count: int | None) -> list[str]:
    """The first list with ``count`` names. Raises if two lists give a name different labels.

    The keys name each list's source. A name that is in only one list is assumed to be a synonym,
    such as 'motorbike' for 'motorcycle'. A list of another length comes from another model and is
    ignored.
    """
    usable = {
        source: list(map(str, names))
        for source, names in lists.items()
        if names is not None and len(names) == count
    }
    for (one, first), (other, second) in itertools.combinations(usable.items(), 2):
        others = list(map(_normalised, second))
        for label, name in enumerate(map(_normalised, first)):
            if name != others[label] and name in others:
                other_label = others.index(name)
                raise InputError(
                    f'{first[label]!r} is class {label} in {one} ({listed(first)}), but class '
                    f'{other_label} in {other} ({listed(second)}). List them in the order '
                    'in which the model was trained'
                )
    return next(iter(usable.values()), [])


def _normalised(name: str) -> str:
    return ' '.join(name.replace('_', ' ').casefold().split())
