"""Applying the settings that were tuned on one results file to another."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .. import coco_files
from ..core import pipeline
from ..core.config.traits import HeadTraits
from ..core.options import parse
from ..errors import InputError
from ..files import require_safe_output
from .collect.results_file import candidates_by_image
from .score.trials import Setting
from .work_dir import OUTPUTS

#: The box format cannot be inferred from fewer boxes.
_MIN_BOXES = 10


class Applied(NamedTuple):
    """The numbers of detections that ``apply`` processed.

    ``untuned`` counts those written unchanged because the annotations lacked their category.
    """

    read: int
    written: int
    untuned: int


class _Tuned(NamedTuple):
    """The fields that ``record_for_apply`` and the search wrote to results.json."""

    test_cfg: Setting
    categories: list[dict[str, int | str]]
    untuned_categories: list[int | str]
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
    """Post-process a results file with tuned settings, as ``mmdet-postproc apply`` does.

    Args:
        work_dir: The work folder of ``tune_results``.
        results: The path of a COCO results file from the same detector.
        out: The path to write.
        operating_point: Whether to apply the thresholds of ``operating_point.py`` too.
        category_map: As in ``--category-map``. The default is that of the tuning run.
        box_format: As in ``--box-format``. The default is that of the tuning run.

    Returns:
        How many detections were read, written, and written unchanged.
    """
    record, results, out = Path(work_dir) / 'results.json', Path(results), Path(out)
    tuned = _tuned(record, operating_point)
    require_safe_output('--out', out, [results, *tuned.inputs, *map(record.with_name, OUTPUTS)])
    categories, untuned = tuned.categories, tuned.untuned_categories
    conventions = coco_files.Conventions(
        category_map or tuned.category_map, box_format or tuned.box_format
    ).checked()
    catalog, classes = coco_files.Catalog(), len(categories)
    catalog.categories.declare(
        record, [*categories, *(dict(id=category_id) for category_id in untuned)]
    )
    catalog.categories.fix_as_truth()
    stages = parse(tuned.test_cfg, HeadTraits(has_factor=False, num_classes=classes)).stages

    detections = coco_files.read_results(results, catalog, conventions)
    unknown = catalog.categories.spellings[catalog.categories.in_truth :]
    if unknown:
        raise InputError(
            f'{results}: category_id {unknown[0]!r} is not among those tuned in {work_dir}. '
            "Give --category-map, to map its ids to those of that run's annotation file"
        )
    is_finite = np.isfinite(detections.boxes).all(1) & np.isfinite(detections.scores)
    if box_format is None:
        _require_same_box_format(results, detections.boxes[is_finite], tuned)
    untuned_rows = np.flatnonzero((detections.categories >= classes) & is_finite)
    if stages.class_filter is not None and stages.class_filter.keep is not None:
        untuned_rows = untuned_rows[:0]
    rows, scores = [untuned_rows], [detections.scores[untuned_rows]]
    labels = [detections.categories[untuned_rows]]
    for image_rows, candidates in candidates_by_image(
        detections, len(catalog.images.spellings), classes
    ):
        kept = pipeline.run(candidates, stages)
        # A score that no stage changed keeps its full precision.
        is_unchanged = kept.scores == candidates.scores[kept.indices]
        labels.append(kept.labels)
        rows.append(image_rows[kept.indices])
        scores.append(np.where(is_unchanged, detections.scores[rows[-1]], kept.scores))
    output = detections.take(np.concatenate(rows))
    output = output._replace(scores=np.concatenate(scores), categories=np.concatenate(labels))
    out.parent.mkdir(parents=True, exist_ok=True)
    coco_files.write_results(out, output, catalog)
    return Applied(len(detections.scores), len(output.scores), len(untuned_rows))


def record_for_apply(
    file: coco_files.ResultFile, truth: coco_files.AnnotationFile
) -> dict[str, object]:
    """The fields of results.json that let ``apply`` read another file in the same way."""
    ids, names = truth.catalog.categories.spellings, truth.class_names
    return dict(
        categories=[dict(id=category_id, name=name) for category_id, name in zip(ids, names)],
        untuned_categories=ids[len(names) :],
        category_map=file.conventions.category_map,
        box_format=file.conventions.box_format,
        corner_like_boxes=float(_could_be_corners(file.results.boxes).mean()),
    )


def _could_be_corners(boxes: np.ndarray) -> np.ndarray:
    """True of all boxes in x1, y1, x2, y2, and of few in x, y, width, height."""
    return (boxes[:, 2:] >= boxes[:, :2]).all(1)


def _require_same_box_format(path: Path, boxes: np.ndarray, tuned: _Tuned) -> None:
    """Check that the boxes look like the tuned file's, as there are no labels to compare with."""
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
            {} if choice is None else choice['test_cfg'],
            list(record['categories']),
            list(record['untuned_categories']),
            [str(record['results']), str(record['ann'])],
            record.get('category_map'),
            record.get('box_format'),
            float(record.get('corner_like_boxes', 0)),
        )
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f'{path} was not written by tune --results ({error!r})') from None
    if choice is None:
        raise InputError(f'{path} has no separate operating point: omit --operating-point')
    return tuned
