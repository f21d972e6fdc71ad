"""Giving a results file the settings that were tuned on another."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import coco_files
from ..core import pipeline
from ..core.options import HeadTraits, parse
from ..errors import InputError
from .collect.results_file import candidates_by_image


class Applied(NamedTuple):
    """How many detections there were, how many are left, and how many of those are untouched
    because the annotations had no such category."""

    read: int
    written: int
    untuned: int


def apply(
    work_dir: str | Path, results: str | Path, out: str | Path, operating_point: bool = False
) -> Applied:
    """Do what ``mmdet-postproc apply`` does."""
    record, results, out = Path(work_dir) / 'results.json', Path(results), Path(out)
    if out.exists() and any(map(out.samefile, (record, results))):
        raise InputError(f'{out} is an input of this run and would be overwritten')
    test_cfg, categories, untuned = _tuned(record, operating_point)
    catalog, classes = coco_files.Catalog(), len(categories)
    catalog.categories.declare(record, [*categories, *(dict(id=each) for each in untuned)])
    catalog.categories.fix_as_truth()
    stages = parse(test_cfg, HeadTraits(has_factor=False, num_classes=classes)).stages

    found = coco_files.read_results(results, catalog)
    for stranger in catalog.categories.spellings[catalog.categories.in_truth :]:
        raise InputError(
            f'{results}: category_id {stranger!r} is none of those that {work_dir} was tuned for. '
            "Write the file with the ids of that run's annotation file"
        )
    is_finite = np.isfinite(found.boxes).all(1) & np.isfinite(found.scores)
    others = np.flatnonzero((found.categories >= classes) & is_finite)
    rows, scores = [others], [found.scores[others]]
    for own, candidates in candidates_by_image(found, len(catalog.images.spellings), classes):
        kept = pipeline.run(candidates, stages)
        is_same = kept.scores == candidates.scores[kept.rows]  # then it keeps all its digits
        rows.append(own[kept.rows])
        scores.append(np.where(is_same, found.scores[rows[-1]], kept.scores))
    left = found.take(np.concatenate(rows))._replace(scores=np.concatenate(scores))
    out.parent.mkdir(parents=True, exist_ok=True)
    coco_files.write_results(out, left, catalog)
    return Applied(len(found.scores), len(left.scores), len(others))


def _tuned(path: Path, operating_point: bool) -> tuple[Any, list[Any], list[Any]]:
    try:
        record = json.loads(path.read_bytes())
        choice = record['operating_point'] if operating_point else record
        categories = list(record['categories']), list(record['untuned_categories'])
        test_cfg = None if choice is None else choice['test_cfg']
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f'{path} was not written by tune --results ({error!r})') from None
    if test_cfg is None:
        raise InputError(f'{path} has no separate operating point: leave --operating-point out')
    return test_cfg, *categories
