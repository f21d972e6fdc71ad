"""Giving a results file the settings that were tuned on another."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import coco_files
from ..core import pipeline
from ..core.config.traits import HeadTraits
from ..core.options import parse
from ..errors import InputError
from ..files import require_safe_output
from .collect.results_file import candidates_by_image
from .work_dir import OUTPUTS

#: Fewer boxes do not show their format.
_MIN_BOXES = 10


class Applied(NamedTuple):
    """How many detections there were, how many are left, and how many of those are untouched
    because the annotations had no such category."""

    read: int
    written: int
    untuned: int


class _Tuned(NamedTuple):
    """From results.json. ``record_for_apply`` describes the fields."""

    test_cfg: Any
    categories: list[Any]
    untuned_categories: list[Any]
    inputs: list[str]
    category_map: str | None
    box_format: str | None
    corner_like_boxes: float


def apply(
    work_dir: str | Path,
    results: str | Path,
    out: str | Path,
    operating_point: bool = False,
    *,
    category_map: str | None = None,
    box_format: str | None = None,
) -> Applied:
    """Do what ``mmdet-postproc apply`` does. The keywords default to what ``tune`` was given."""
    record, results, out = Path(work_dir) / 'results.json', Path(results), Path(out)
    tuned = _tuned(record, operating_point)
    require_safe_output('--out', out, [results, *tuned.inputs, *map(record.with_name, OUTPUTS)])
    categories, untuned = tuned.categories, tuned.untuned_categories
    own = category_map or tuned.category_map, box_format or tuned.box_format
    conventions = coco_files.Conventions(*own).checked()
    catalog, classes = coco_files.Catalog(), len(categories)
    catalog.categories.declare(record, [*categories, *(dict(id=each) for each in untuned)])
    catalog.categories.fix_as_truth()
    stages = parse(tuned.test_cfg, HeadTraits(has_factor=False, num_classes=classes)).stages

    found = coco_files.read_results(results, catalog, conventions)
    for stranger in catalog.categories.spellings[catalog.categories.in_truth :]:
        raise InputError(
            f'{results}: category_id {stranger!r} is none of those that {work_dir} was tuned for. '
            "Give --category-map, to map its ids to those of that run's annotation file"
        )
    is_finite = np.isfinite(found.boxes).all(1) & np.isfinite(found.scores)
    if box_format is None:
        _require_same_box_format(results, found.boxes[is_finite], tuned)
    others = np.flatnonzero((found.categories >= classes) & is_finite)
    rows, scores = [others], [found.scores[others]]
    for own, candidates in candidates_by_image(found, len(catalog.images.spellings), classes):
        kept = pipeline.run(candidates, stages)
        is_same = kept.scores == candidates.scores[kept.indices]  # then it keeps all its digits
        rows.append(own[kept.indices])
        scores.append(np.where(is_same, found.scores[rows[-1]], kept.scores))
    left = found.take(np.concatenate(rows))._replace(scores=np.concatenate(scores))
    out.parent.mkdir(parents=True, exist_ok=True)
    coco_files.write_results(out, left, catalog)
    return Applied(len(found.scores), len(left.scores), len(others))


def record_for_apply(file: coco_files.ResultFile, truth: coco_files.Truth) -> dict[str, Any]:
    """What ``apply`` needs to read another file as this one was read."""
    ids, names = truth.catalog.categories.spellings, truth.class_names
    return dict(
        categories=[dict(id=each, name=name) for each, name in zip(ids, names)],
        untuned_categories=ids[len(names) :],
        category_map=file.conventions.category_map,
        box_format=file.conventions.box_format,
        corner_like_boxes=float(_could_be_corners(file.results.boxes).mean()),
    )


def _could_be_corners(boxes: np.ndarray) -> np.ndarray:
    """True of all boxes in x1, y1, x2, y2, and of few in x, y, width, height."""
    return (boxes[:, 2:] >= boxes[:, :2]).all(1)


def _require_same_box_format(path: Path, boxes: np.ndarray, tuned: _Tuned) -> None:
    """Without labels, only the file that was tuned can tell what this one should look like."""
    if len(boxes) < _MIN_BOXES:
        return
    if (boxes[:, 2:] < 0).any(1).mean() > 0.5:
        raise InputError(
            f'most boxes of {path} have a negative size when read as {tuned.box_format or "xywh"}, '
            'like the file that was tuned: give --box-format'
        )
    if _could_be_corners(boxes).all() and tuned.corner_like_boxes < 0.5:
        raise InputError(
            f'the boxes of {path} look like x1, y1, x2, y2, unlike those of the file that was '
            'tuned. Give --box-format xyxy, or --box-format xywh if they are x, y, width, height'
        )


def _tuned(path: Path, operating_point: bool) -> _Tuned:
    try:
        record = json.loads(path.read_bytes())
        choice = record['operating_point'] if operating_point else record
        tuned = _Tuned(
            None if choice is None else choice['test_cfg'],
            list(record['categories']),
            list(record['untuned_categories']),
            [str(record['results']), str(record['ann'])],
            record.get('category_map'),
            record.get('box_format'),
            float(record.get('corner_like_boxes', 0)),
        )
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f'{path} was not written by tune --results ({error!r})') from None
    if tuned.test_cfg is None:
        raise InputError(f'{path} has no separate operating point: leave --operating-point out')
    return tuned
