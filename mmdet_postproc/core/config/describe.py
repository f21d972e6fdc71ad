"""Settings as text, for ``check`` and the tuner's summary."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from .traits import UNLIMITED

_MAX_LISTED = 6


def format_value(value: object, names: Sequence[str] = ()) -> str:
    """A number, a list, or an array with an entry for each class.

    Args:
        value: None, ``UNLIMITED`` and minus infinity all read as 'none'.
        names: The classes' names. Without them the label indices are shown.
    """
    if isinstance(value, np.ndarray):
        entries = [format_value(entry) for entry in value.tolist()] or ['none']
        most_common = max(sorted(set(entries)), key=entries.count)
        named = zip(names or [f'class {label}' for label in range(len(entries))], entries)
        if entries.count(most_common) == 1 < len(entries):
            return ', '.join(f'{name}: {entry}' for name, entry in named)
        others = ', '.join(f'{name}: {entry}' for name, entry in named if entry != most_common)
        return f'{most_common} ({others})' if others else most_common
    if isinstance(value, list):
        return f'({", ".join(map(format_value, value))})'
    if value is None or value in (UNLIMITED, -np.inf):
        return 'none'
    return f'{value:g}' if isinstance(value, float) else str(value)


def first_classes(items: Sequence[str]) -> str:
    """Join one item for each class with commas, truncating a long list."""
    listed, rest = ', '.join(items[:_MAX_LISTED]), len(items) - _MAX_LISTED
    return f'{listed} and {rest} more classes' if rest > 0 else listed
