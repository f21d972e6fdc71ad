"""Distinguishing a misspelt key from one that other code reads."""

from __future__ import annotations

import re
from typing import Iterable

#: Words that people write out, and mmdet abbreviates.
_ABBREVIATIONS = {r'th?res[a-z]*': 'thr', r'image': 'img', r'^postprocess$': 'postproc'}
#: Too many other names are one letter away from a key as short as ``nms``.
_MIN_LENGTH = 4


def misspelt_key(name: str, known: Iterable[str]) -> str | None:
    """The known key from which ``name`` differs only in case, abbreviations and one typing error.

    A name with one more word or a digit, such as ``kp_score_thr``, is a different key.
    """
    normalised = name.lower()
    for pattern, short in _ABBREVIATIONS.items():
        normalised = re.sub(pattern, short, normalised)
    if any(map(str.isdigit, normalised)):
        return None
    for key in known:
        if normalised == key or (len(key) >= _MIN_LENGTH and _is_one_edit(normalised, key)):
            return key
    return None


def _is_one_edit(a: str, b: str) -> bool:
    """Whether one character is added, dropped or replaced, or two neighbours are swapped."""
    same = next((i for i, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))
    a, b = a[same:], b[same:]
    return a[1:] in (b, b[1:]) or a == b[1:] or a == b[1::-1] + b[2:]
