"""Refusing a result file that hardly matches the annotations or another file, with the cause.

The cause is found by reading the file in other ways, until one matches. The file is never used in
that way unasked: the error names the option.
"""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Iterator, NamedTuple

import numpy as np

from ..core.box_units import are_normalised
from ..errors import InputError
from .conventions import POSITIONS, Conventions, as_xywh, mapped_category
from .file_names import FileNames
from .ids import Catalog, id_meaning
from .matching import Count, Reference
from .results import Results
from .truth import Truth

#: How many of an image's best boxes are matched. A result file also offers only its best.
_TOP_AGAINST_TRUTH, _TOP_AGAINST_RESULTS, _TOP_OFFERED = 10, 3, 30
#: Fewer boxes than this prove nothing.
_MIN_BOXES = 5
#: A file that matches a little is refused too if another reading matches this many times more.
_TIMES_BETTER = 6
#: The same for ids that ignore the gaps in the annotations', and so are right up to the first gap.
_TIMES_BETTER_WITH_GAPS = 1.25
#: Two categories are reported as confused from this many objects, and this fraction of them.
_MIN_CONFUSED, _CONFUSED_FRACTION = 10, 0.9
_GIVE_PAIRS = 'give --category-map OLD=NEW,OLD=NEW,... for this file'
_BOX_FORMATS = {'xyxy': 'x1, y1, x2, y2', 'cxcywh': 'centre x, centre y, width, height'}


class ResultFile(NamedTuple):
    path: Path
    results: Results
    conventions: Conventions


class _Reading(NamedTuple):
    """Another way to read a file."""

    results: Results
    cause: str
    option: str
    times_better: float = _TIMES_BETTER


def check_against_truth(file: ResultFile, truth: Truth) -> list[str]:
    """Refuse results that cannot be meant for these annotations, and return any doubts."""
    path, results, catalog = file.path, file.results, truth.catalog
    for stranger in results.images[results.images >= truth.image_count][:1]:
        raise InputError(
            f'{path}: image {catalog.images.spellings[stranger]!r} is not in {truth.path}, as an '
            'id or as a file name. Give the annotations of the images that the detector ran on'
        )
    blank = np.ones(len(truth.images)), np.full(len(truth.images), None)
    objects = Results(truth.images, truth.categories, truth.boxes, *blank).take(~truth.crowds)
    reference = Reference(objects, _TOP_AGAINST_TRUTH, None, truth.verified is not None)
    count = _check_readings(file, reference, truth.path, catalog)

    known = results.categories < catalog.categories.in_truth
    if len(known) and not known.any():
        raise InputError(f'{path}: none of its category ids is in {truth.path}: {_GIVE_PAIRS}')
    evidence = count.boxes if count.matched else min(len(results.scores), len(objects.scores))
    if evidence >= _MIN_BOXES and not count.is_match:
        raise InputError(_no_match(file, reference, truth.path, count))
    return list(_confusions(file, reference, truth.path, catalog))


def check_against_results(file: ResultFile, other: ResultFile, catalog: Catalog) -> list[str]:
    """The same for two result files. As each may have found what the other has missed, only a
    reading that matches far better refuses one."""
    if other.conventions.category_map is not None:  # then the user has compared their ids
        file = file._replace(conventions=file.conventions._replace(category_map='same'))
    reference = Reference(other.results, _TOP_AGAINST_RESULTS, _TOP_OFFERED)
    count = _check_readings(file, reference, other.path, catalog)
    if count.boxes >= _MIN_BOXES and not count.is_match:
        return [_no_match(file, reference, other.path, count)]
    return list(_confusions(file, reference, other.path, catalog))


def _check_readings(file: ResultFile, reference: Reference, other: Path, catalog: Catalog) -> Count:
    """How the file matches as it is read. It is refused if another reading is far better."""
    boxes = {str(file.path): file.results, str(other): reference.boxes}
    are_normalised({name: own.take(_spread(own)).corners() for name, own in boxes.items()})
    count = reference.match(file.results)
    readings = _category_readings(file, catalog)
    if _TIMES_BETTER * count.matched <= count.boxes or not count.is_match:
        readings += _other_readings(file, catalog)
    else:
        readings = [each for each in readings if each.times_better < _TIMES_BETTER]
    counts = [(reference.match(reading.results), reading) for reading in readings]
    for better, reading in sorted(counts, key=lambda pair: -pair[0].matched):
        times = reading.times_better if count.is_match else 1
        if better.is_match and better.matched >= times * count.matched + _MIN_BOXES:
            raise InputError(
                f'{file.path} does not match {other}: {reading.cause}. Give {reading.option} for '
                f'this file: {better.matched:,} of its best boxes then match, instead of '
                f'{count.matched:,}'
            )
    return count


def _spread(results: Results, count: int = 10_000) -> slice:
    return slice(None, None, len(results.scores) // count + 1)


def _category_readings(file: ResultFile, catalog: Catalog) -> list[_Reading]:
    if file.conventions.category_map is not None:
        return []
    ids = catalog.categories
    listed = ids.spellings[: ids.in_truth]
    causes = {
        rule: f"its category ids are positions in the annotations' list, counted from {first}"
        for rule, first in POSITIONS.items()
        if listed
    }
    causes.update({'+1': 'its category ids are 1 lower', '-1': 'its category ids are 1 higher'})
    readings = []
    for rule, cause in causes.items():
        new = (mapped_category(old, rule, listed) for old in ids.spellings)
        found = (None if each is None else ids.find(each) for each in new)
        table = np.array([len(ids.spellings) if n is None else n for n in found], np.int64)
        keeps_first = len(table) > 0 and table[0] == 0
        times = _TIMES_BETTER_WITH_GAPS if keeps_first else _TIMES_BETTER
        results = file.results._replace(categories=table[file.results.categories])
        readings.append(_Reading(results, cause, f'--category-map {rule}', times))
    return readings


def _other_readings(file: ResultFile, catalog: Catalog) -> Iterator[_Reading]:
    results, images = file.results, catalog.images
    if file.conventions.box_format is None:
        for name, meaning in _BOX_FORMATS.items():
            cause = f'its boxes are {meaning}, not x, y, width, height'
            boxes = as_xywh(results.boxes, name)
            yield _Reading(results._replace(boxes=boxes), cause, f'--box-format {name}')
    if images.in_truth and not file.conventions.match_by_stem:
        index = FileNames(images.names)
        found = (index.find(str(id_meaning(each))).images for each in images.spellings)
        table = np.array([own[0] if own else len(images.spellings) for own in found], np.int64)
        cause = "its image ids are the stems of the images' file names"
        yield _Reading(results._replace(images=table[results.images]), cause, '--match-by-stem')


def _no_match(file: ResultFile, reference: Reference, other: Path, count: Count) -> str:
    def without_categories(results: Results) -> Results:
        return results._replace(categories=np.zeros_like(results.categories))

    any_category = reference._replace(boxes=without_categories(reference.boxes))
    if any_category.match(without_categories(file.results)).is_match:
        cause = f'The boxes do, but their category ids differ: {_GIVE_PAIRS}'
    else:
        cause = (
            'Most likely the files are of different images, such as two splits that use the same '
            "ids; or the boxes are not in the original images' pixels"
        )
    return (
        f'{file.path} does not match {other}: only {count.matched:,} of its {count.boxes:,} best '
        f'boxes lie on a box of the same category, and {count.by_chance:.0f} would by chance. '
        + cause
    )


def _confusions(
    file: ResultFile, reference: Reference, other: Path, catalog: Catalog
) -> Iterator[str]:
    """A detector may well take one class for another. Only two that change places are refused."""
    pairs, ids = reference.category_pairs(file.results), catalog.categories.spellings
    totals: Counter[int] = Counter()
    for (theirs, _), count in pairs.items():
        totals[theirs] += count
    confused = [
        (ids[theirs], ids[ours])
        for (theirs, ours), count in pairs.items()
        if ours != theirs and count >= max(_MIN_CONFUSED, _CONFUSED_FRACTION * totals[theirs])
    ]
    for wanted, own in confused:
        finding = f'The objects of category {wanted!r} in {other} are {own!r} in {file.path}'
        if (own, wanted) in confused and file.conventions.category_map is None:
            rule = ','.join(f'{old}={new}' for new, old in confused)
            raise InputError(
                f'{finding}, and the other way round. Give --category-map {rule} for that file'
            )
        yield f'{finding}. If that is only another id for them, give --category-map {own}={wanted}'
