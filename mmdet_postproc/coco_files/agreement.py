"""Rejecting a result file that does not match the annotations or another result file.

To find the cause, other interpretations of the file's ids and boxes are tried. One that matches is
never applied automatically: the error names the option that selects it.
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
from .ids import Catalog, canonical_id
from .matching import MatchCount, Reference
from .results import Results
from .truth import AnnotationFile

#: How many top boxes of each image are matched: against annotations, against another result file,
#: and in that other file.
_TOP_AGAINST_TRUTH, _TOP_AGAINST_RESULTS, _TOP_OF_REFERENCE = 10, 3, 30
#: Fewer boxes than this are not enough evidence.
_MIN_BOXES = 5
#: A file that matches is still rejected if another interpretation matches this many times more.
_MIN_GAIN = 6
#: The same for consecutive ids where the annotations' have gaps. They agree up to the first gap.
_MIN_GAIN_WITH_GAPS = 1.25
#: Two categories are reported as confused from this many objects, and this fraction of them.
_MIN_CONFUSED, _CONFUSED_FRACTION = 10, 0.9
_CATEGORY_MAP_HINT = 'give --category-map OLD=NEW,OLD=NEW,... for this file'
_BOX_FORMATS = {'xyxy': 'x1, y1, x2, y2', 'cxcywh': 'centre x, centre y, width, height'}


class ResultFile(NamedTuple):
    """A result file's detections, and the conventions with which they were read."""

    path: Path
    results: Results
    conventions: Conventions


class _Interpretation(NamedTuple):
    """The file as it would be read with another option."""

    results: Results
    cause: str
    option: str
    min_gain: float = _MIN_GAIN


def check_against_truth(file: ResultFile, truth: AnnotationFile) -> list[str]:
    """Check that a result file belongs to the annotations.

    Args:
        file: Read with ``truth.catalog``.
        truth: The annotations.

    Returns:
        Warnings about categories that may be confused.

    Raises:
        InputError: If the file does not match. The message names the likely cause.
    """
    path, results, catalog = file.path, file.results, truth.catalog
    unknown = results.images[results.images >= truth.image_count]
    if len(unknown):
        raise InputError(
            f'{path}: image {catalog.images.spellings[unknown[0]]!r} is not in {truth.path}, as an '
            'id or as a file name. Give the annotations of the images that the detector ran on'
        )
    scores, extras = np.ones(len(truth.images)), np.full(len(truth.images), None)
    annotations = Results(truth.images, truth.categories, truth.boxes, scores, extras)
    objects = annotations.take(~truth.crowds)
    reference = Reference(objects, _TOP_AGAINST_TRUTH, None, truth.verified is not None)
    count = _check_interpretations(file, reference, truth.path, catalog)

    known = results.categories < catalog.categories.in_truth
    if len(known) and not known.any():
        raise InputError(
            f'{path}: none of its category ids is in {truth.path}: {_CATEGORY_MAP_HINT}'
        )
    evidence = count.boxes if count.matched else min(len(results.scores), len(objects.scores))
    if evidence >= _MIN_BOXES and not count.is_match:
        raise InputError(_mismatch_message(file, reference, truth.path, count))
    return list(_confusions(file, reference, truth.path, catalog))


def check_against_results(file: ResultFile, other: ResultFile, catalog: Catalog) -> list[str]:
    """Check that two result files use the same ids and box format.

    Each detector may find what the other misses, so a poor match alone is only a warning.

    Args:
        file: The file to check.
        other: The file to compare it with.
        catalog: The catalog with which both were read.

    Returns:
        Warnings about a poor match or confused categories.

    Raises:
        InputError: If another interpretation of ``file`` matches far better.
    """
    if other.conventions.category_map is not None:  # then the user has compared their ids
        file = file._replace(conventions=file.conventions._replace(category_map='same'))
    reference = Reference(other.results, _TOP_AGAINST_RESULTS, _TOP_OF_REFERENCE)
    count = _check_interpretations(file, reference, other.path, catalog)
    if count.boxes >= _MIN_BOXES and not count.is_match:
        return [_mismatch_message(file, reference, other.path, count)]
    return list(_confusions(file, reference, other.path, catalog))


def _check_interpretations(
    file: ResultFile, reference: Reference, other: Path, catalog: Catalog
) -> MatchCount:
    """Count the file's matches. Raises if another interpretation matches far better."""
    boxes = {str(file.path): file.results, str(other): reference.boxes}
    are_normalised({name: part.take(_subsample(part)).corners() for name, part in boxes.items()})
    count = reference.match(file.results)
    alternatives = _category_interpretations(file, catalog)
    if _MIN_GAIN * count.matched <= count.boxes or not count.is_match:
        alternatives += _other_interpretations(file, catalog)
    else:
        alternatives = [
            alternative for alternative in alternatives if alternative.min_gain < _MIN_GAIN
        ]
    counts = [(reference.match(alternative.results), alternative) for alternative in alternatives]
    for better, alternative in sorted(counts, key=lambda pair: -pair[0].matched):
        min_gain = alternative.min_gain if count.is_match else 1
        if better.is_match and better.matched >= min_gain * count.matched + _MIN_BOXES:
            raise InputError(
                f'{file.path} does not match {other}: {alternative.cause}. '
                f'Give {alternative.option} for this file: {better.matched:,} of its best boxes '
                f'then match, instead of {count.matched:,}'
            )
    return count


def _subsample(results: Results, count: int = 10_000) -> slice:
    return slice(None, None, len(results.scores) // count + 1)


def _category_interpretations(file: ResultFile, catalog: Catalog) -> list[_Interpretation]:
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
    alternatives = []
    for rule, cause in causes.items():
        mapped = (mapped_category(old, rule, listed) for old in ids.spellings)
        numbers = (None if value is None else ids.find(value) for value in mapped)
        table = np.array([len(ids.spellings) if n is None else n for n in numbers], np.int64)
        keeps_first = len(table) > 0 and table[0] == 0
        min_gain = _MIN_GAIN_WITH_GAPS if keeps_first else _MIN_GAIN
        results = file.results._replace(categories=table[file.results.categories])
        alternatives.append(_Interpretation(results, cause, f'--category-map {rule}', min_gain))
    return alternatives


def _other_interpretations(file: ResultFile, catalog: Catalog) -> Iterator[_Interpretation]:
    results, images = file.results, catalog.images
    if file.conventions.box_format is None:
        for name, meaning in _BOX_FORMATS.items():
            cause = f'its boxes are {meaning}, not x, y, width, height'
            boxes = as_xywh(results.boxes, name)
            yield _Interpretation(results._replace(boxes=boxes), cause, f'--box-format {name}')
    if images.in_truth and not file.conventions.match_by_stem:
        index = FileNames(images.names)
        matches = (index.find(str(canonical_id(value))).images for value in images.spellings)
        unknown = len(images.spellings)
        table = np.array([match[0] if match else unknown for match in matches], np.int64)
        by_stem = results._replace(images=table[results.images])
        cause = "its image ids are the stems of the images' file names"
        yield _Interpretation(by_stem, cause, '--match-by-stem')


def _mismatch_message(
    file: ResultFile, reference: Reference, other: Path, count: MatchCount
) -> str:
    def without_categories(results: Results) -> Results:
        return results._replace(categories=np.zeros_like(results.categories))

    any_category = reference._replace(boxes=without_categories(reference.boxes))
    if any_category.match(without_categories(file.results)).is_match:
        cause = f'The boxes do, but their category ids differ: {_CATEGORY_MAP_HINT}'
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
    """Warn about consistently confused categories. Only two swapped ones are an error."""
    pairs, ids = reference.category_pairs(file.results), catalog.categories.spellings
    totals: Counter[int] = Counter()
    for (expected, _), count in pairs.items():
        totals[expected] += count
    confused = [
        (ids[expected], ids[predicted])
        for (expected, predicted), count in pairs.items()
        if predicted != expected
        and count >= max(_MIN_CONFUSED, _CONFUSED_FRACTION * totals[expected])
    ]
    for expected_id, predicted_id in confused:
        finding = (
            f'The objects of category {expected_id!r} in {other} are {predicted_id!r} '
            f'in {file.path}'
        )
        if (predicted_id, expected_id) in confused and file.conventions.category_map is None:
            rule = ','.join(f'{old}={new}' for new, old in confused)
            raise InputError(
                f'{finding}, and the other way round. Give --category-map {rule} for that file'
            )
        yield (
            f'{finding}. If that is only another id for them, give '
            f'--category-map {predicted_id}={expected_id}'
        )
