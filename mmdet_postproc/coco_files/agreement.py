"""Whether two files can describe the same objects: in one unit, with the same category ids."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Sequence

import numpy as np

from ..box_units import are_normalised
from ..errors import InputError
from .ids import Catalog
from .results import Results

#: The evidence is the best boxes of some images.
_IMAGES, _BOXES = 200, 30
_SAME_OBJECT_IOU = 0.7
#: Two ids are one category if this many objects, and this share of those of either, have both.
_ENOUGH_OBJECTS, _NEARLY_ALL = 10, 0.9
_ENOUGH_BOXES = 50
_REMEDY = 'Write all files with the category ids of one annotation file'


def check_agreement(files: Sequence[tuple[Path, Results]], catalog: Catalog) -> None:
    """Refuse the two ``files`` if they clearly cannot belong together."""
    (path, ours), (other_path, theirs) = files
    names = path, other_path
    shared = np.intersect1d(_present(ours.images), _present(theirs.images))[:_IMAGES]
    samples = [each.take(np.isin(each.images, shared)) for each in (ours, theirs)]
    are_normalised({str(name): each.corners() for name, each in zip(names, samples)})
    pairs = _categories_of_shared_objects(samples[0], samples[1], shared, catalog)
    ids = [set(catalog.categories.spelled(_present(each.categories))) for each in (ours, theirs)]

    swapped = Counter({pair[::-1]: n for pair, n in pairs.items()})
    for one, other, by_pair in ((0, 1, pairs), (1, 0, swapped)):
        if _holds_corners(samples[one].boxes, samples[other].boxes):
            raise InputError(
                f'the boxes of {names[one]} are x1, y1, x2, y2, unlike those of {names[other]}: '
                'a bbox must be x, y, width, height'
            )
        if _counts_from_zero(ids[one], ids[other], by_pair):
            raise InputError(
                f'the category ids of {names[one]} count from 0, and those of {names[other]} '
                f'from 1. {_REMEDY}'
            )
    for (own, other), count in pairs.items():
        if own != other and count >= _ENOUGH_OBJECTS:
            either = sum(n for pair, n in pairs.items() if pair[0] == own or pair[1] == other)
            if count >= _NEARLY_ALL * either:
                raise InputError(
                    f'the objects that have the category id {own!r} in {path} have {other!r} in '
                    f'{other_path}. {_REMEDY}'
                )


def overlaps(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """The IoU of each of our boxes with each of theirs, which are x, y, width, height."""
    a, b = ours[:, None], theirs[None]
    with np.errstate(all='ignore'):
        ends = np.minimum(a[..., :2] + a[..., 2:], b[..., :2] + b[..., 2:])
        shared = (ends - np.maximum(a[..., :2], b[..., :2])).clip(0).prod(2)
        return np.nan_to_num(shared / (a[..., 2:].prod(2) + b[..., 2:].prod(2) - shared))


def _categories_of_shared_objects(
    ours: Results, theirs: Results, images: np.ndarray, catalog: Catalog
) -> Counter:
    """How often each pair of ids is the two files' best guess for one object."""
    pairs: Counter = Counter()
    spellings = catalog.categories.spellings
    for image in images:
        a, b = (_best(each, image) for each in (ours, theirs))
        same = overlaps(a.boxes, b.boxes) > _SAME_OBJECT_IOU
        partners = same.argmax(1)  # the first is the best
        is_mutual = same.any(1) & (same.argmax(0)[partners] == np.arange(len(partners)))
        for own, other in zip(a.categories[is_mutual], b.categories[partners[is_mutual]]):
            pairs[spellings[own], spellings[other]] += 1
    return pairs


def _present(numbers: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.bincount(numbers))


def _best(results: Results, image: int) -> Results:
    rows = np.flatnonzero(results.images == image)
    return results.take(rows[np.argsort(-results.scores[rows], kind='stable')[:_BOXES]])


def _holds_corners(boxes: np.ndarray, others: np.ndarray) -> bool:
    """As x, y, width and height, every one of these boxes would be larger than its offset."""
    own, other = ((each[:, 2:] >= each[:, :2]).all(1) for each in (boxes, others))
    return len(own) >= _ENOUGH_BOXES and own.all() and other.mean() < 0.5


def _counts_from_zero(ours: set, theirs: set, pairs: Counter) -> bool:
    """A file may just lack category 0, so the objects that both files found have the last word."""
    own, other = ({_whole(each) for each in ids} - {None} for ids in (ours, theirs))
    if 0 not in own or 0 in other:
        return False
    steps = Counter({0: 0})
    for (a, b), count in pairs.items():
        if _whole(a) is not None and _whole(b) is not None:
            steps[int(b) - int(a)] += count
    if steps[0] or steps[1]:
        return steps[1] > steps[0]
    return len(own) > 1 and {each + 1 for each in own if each is not None} == other


def _whole(spelling: int | str) -> int | None:
    return int(spelling) if str(spelling).isdecimal() else None
