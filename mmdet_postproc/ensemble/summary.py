"""What the ``ensemble`` command prints."""

from __future__ import annotations

from pathlib import Path
from typing import Iterator, Sequence

import numpy as np

from ..coco_files import AnnotationFile, Results
from ..errors import InputError
from ..tuning.collect.results_file import trials_of
from ..tuning.score.objectives import MeanAP
from .coverage import Coverage
from .fit import FOLDS, EnsembleFit
from .fusion import Member


def table(
    paths: Sequence[Path],
    files: Sequence[Results],
    members: Sequence[Member],
    images: int,
    truth: AnnotationFile | None,
    was_fitted: bool,
) -> Iterator[str]:
    """A row for each input, and a last one for the result."""
    width, scores = max(len(str(path)) for path in paths), []
    weights = [*(f'{member.weight:g}' for member in members), '']
    scored = '' if truth is None else '     mAP    AP50'
    yield f'{"":{width}}  detections{scored}  {"images":>17}  weight'
    for path, results, weight in zip(paths, files, weights):
        if truth is not None:
            scores.append(_score(results, truth))
            scored = '{:8.4f}{:8.4f}'.format(*scores[-1])
        covered = f'{len(np.unique(results.images)):,} of {images:,}'
        row = f'{path!s:{width}}  {len(results.scores):>10,}{scored}  {covered:>17}  {weight:>6}'
        yield row.rstrip()
    if scores and not was_fitted and scores[-1][0] < max(scores)[0] - 0.00005:
        yield 'The result is below the best input. --save-fit finds weights that suit these files.'


def gaps(paths: Sequence[Path], covered: Coverage) -> Iterator[str]:
    """Report the files that lack some images, and how those images were fused."""
    in_any = covered.has_detections.any(0)
    for path, has_detections, was_run in zip(paths, *covered):
        if has_detections.sum() < in_any.sum():
            effect = 'The other images are fused without it'
            if was_run.all():
                effect = (
                    'It counts as having no detections in the others, which lowers their scores. '
                    'If it was not run on them, give --missing-images skip'
                )
            yield f'{path} covers {has_detections.sum():,} of {in_any.sum():,} images. {effect}.'


def held_out(fitted: EnsembleFit, path: Path) -> Iterator[str]:
    """Report each weighting's held-out gain, and which one was selected."""
    yield ''
    yield f'mAP gain over the best file, held out ({FOLDS} folds), with its 95% interval:'
    width = max(len(weighting.name) for weighting in fitted.weightings)
    for name, _, gain, (low, high) in fitted.weightings[1:]:
        yield f'  {name:{width}}  {gain:+.4f}  ({low:+.4f} to {high:+.4f})'
    yield f'Used, and saved in {path}: {fitted.selected.name}.'


def _score(results: Results, truth: AnnotationFile) -> tuple[float, float]:
    """mAP and AP50."""
    if truth.crowds.all():
        raise InputError(f'{truth.path}: the ground truth has no objects, so mAP is undefined')
    trials = trials_of(results, truth)
    outcome, all_images = trials.outcome(trials.start, coco=True), np.ones(trials.images)
    mean_ap, ap50 = (MeanAP(flag).scorer(trials, outcome)(all_images)[0] for flag in (False, True))
    return mean_ap, ap50
