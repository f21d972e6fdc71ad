"""Assigning each detection of a result file to an image.

A ``file_name`` takes precedence if an earlier file has that name too. Otherwise the ``image_id`` is
looked up among the known ids, and then among the known file names and stems.
"""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple, Sequence

import numpy as np

from ..errors import InputError
from .file_names import FileNames
from .ids import Id, Ids, canonical_id


class _Key(NamedTuple):
    """How a result file refers to one image."""

    id: Id
    name: str | None


def number_images(
    path: Path, ids: Sequence[Id], names: Sequence[str | None], known: Ids, by_stem: bool
) -> np.ndarray:
    """The number in ``known`` of each detection's image. Unknown images are added.

    With ``by_stem``, an id without a name is the stem of a file name even if it is a known id too.
    """
    keys = list(map(_Key._make, dict.fromkeys(zip(ids, names))))
    index = FileNames(known.names)
    numbers = _lookup(path, {key: key.name for key in keys if key.name}, index, known)
    matched_by_name = bool(numbers)

    unnamed = {key: str(canonical_id(key.id)) for key in keys if not key.name}
    unknown = {key: text for key, text in unnamed.items() if known.find(key.id) is None}
    if by_stem or (unknown and known.in_truth and _are_all_found(list(unnamed.values()), index)):
        numbers.update(_lookup(path, unnamed, index, known))
    else:
        texts = {key: text for key, text in unknown.items() if canonical_id(key.id) == text}
        numbers.update(_lookup(path, texts, index, known))

    remaining, earlier = [key for key in keys if key not in numbers], set(known.names)
    for key, number in zip(remaining, known.number(path, [key.id for key in remaining]).tolist()):
        name = key.name or unnamed[key]
        is_other_image = number in earlier and (matched_by_name if key.name else by_stem)
        if is_other_image and known.in_truth:
            raise InputError(f'{path}: no image of the annotations is named {name!r}')
        has_name = bool(key.name) or canonical_id(key.id) == name
        if is_other_image:
            number = known.add(name, name)  # its id belongs to the other image
        elif has_name and not known.in_truth and number not in earlier:
            is_free = known.names.setdefault(number, name) == name
            number = number if is_free else known.add(canonical_id(key.id), name)
        numbers[key] = number
    by_pair: dict[tuple, int] = dict(numbers.items())
    return np.fromiter(map(by_pair.__getitem__, zip(ids, names)), np.int64, len(ids))


def _are_all_found(names: Sequence[str], index: FileNames) -> bool:
    return all(index.find(name).images for name in names)


def _lookup(path: Path, names: dict[_Key, str], index: FileNames, known: Ids) -> dict[_Key, int]:
    """Map keys to images by name. If several names match one image, the closest is used."""
    claims: dict[int, list[tuple[tuple[int, bool], _Key]]] = {}
    for key, name in names.items():
        images, closeness = index.find(name)
        by_id = known.find(key.id)
        if len(images) > 1 and by_id not in images:
            raise InputError(
                f'{path}: {name!r} may be {known.names[images[0]]!r} or '
                f'{known.names[images[1]]!r}: give each detection a file_name with its folder'
            )
        if images:
            image = by_id if len(images) > 1 and by_id is not None else images[0]
            claims.setdefault(image, []).append((closeness, key))
    numbers = {}
    for image, image_claims in claims.items():
        best = max(closeness for closeness, _ in image_claims)
        closest = [key for closeness, key in image_claims if closeness == best]
        if len({names[key] for key in closest}) == 1:
            numbers.update(dict.fromkeys(closest, image))
    return numbers
