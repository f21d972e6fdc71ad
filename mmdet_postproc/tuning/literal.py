"""Values as Python source for a config file. mmdet 2's own writer does not escape strings."""

from __future__ import annotations

import keyword
import math
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..errors import InputError

_WIDTH = 100
_INDENT = '    '


class Labelled(NamedTuple):
    """A list that is written one item to a line, each with a comment."""

    items: Sequence[object]
    labels: Sequence[str]


def literal(value: object, depth: int = 0, compact: bool = False) -> str:
    """Format a value as Python source.

    Args:
        value: A scalar, string, path or array, or a list, tuple or mapping of those.
        depth: The indentation level of the line on which it starts.
        compact: Whether a list that spans several lines has several items on each.
    """
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, (str, os.PathLike)):
        # mmdet fills in {{...}} anywhere in a config's text, also inside strings and comments.
        return ascii(str(value)).replace('{', r'\x7b')
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if value is None or isinstance(value, (bool, int, float, range)):
        return repr(value)
    if isinstance(value, Labelled):
        lines = [f'{literal(item)},  # {literal(label)}' for item, label in zip(*value)]
        return _block('[', lines, ']', depth)
    if isinstance(value, Mapping):
        named = all(map(_is_name, value))
        keys = [f'{key}=' if named else f'{literal(key)}: ' for key in value]
        opening, closing = ('dict(', ')') if named else ('{', '}')
        parts = [key + literal(item, depth + 1, compact) for key, item in zip(keys, value.values())]
    elif isinstance(value, (list, tuple)):
        opening, closing = ('[', ']') if isinstance(value, list) else ('(', ')')
        parts = [literal(item, depth + 1, compact) for item in value]
    else:
        raise InputError(
            f'the config contains {value!r}, which cannot be written into a config file'
        )
    trailing_comma = ',' if opening == '(' and len(parts) == 1 else ''
    line = opening + ', '.join(parts) + trailing_comma + closing
    # 20 leaves room for the preceding key.
    if '\n' not in line and len(_INDENT) * depth + len(line) + 20 <= _WIDTH:
        return line
    lines = [f'{part},' for part in parts]
    if compact and not isinstance(value, Mapping):
        lines = _filled(lines, _WIDTH - len(_INDENT) * (depth + 1))
    return _block(opening, lines, closing, depth)


def _filled(items: Sequence[str], width: int) -> list[str]:
    lines: list[str] = []
    for item in items:
        if lines and len(lines[-1]) + 1 + len(item) <= width:
            lines[-1] += f' {item}'
        else:
            lines.append(item)
    return lines


def _is_name(key: object) -> bool:
    if not isinstance(key, str):
        return False
    return key.isascii() and key.isidentifier() and not keyword.iskeyword(key)


def _block(opening: str, lines: Sequence[str], closing: str, depth: int) -> str:
    inner = (_INDENT * (depth + 1) + line for line in lines)
    return '\n'.join((opening, *inner, _INDENT * depth + closing))
