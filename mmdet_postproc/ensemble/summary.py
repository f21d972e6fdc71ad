"""What the ``ensemble`` command prints."""

from __future__ import annotations

from pathlib import Path
from typing import Iterator, Sequence

import numpy as np

from ..coco_files import Results, Truth
from ..errors import InputError
from ..tuning.collect.results_file import trials_of
from ..tuning.score.objectives import MeanAP
from .coverage import Coverage
from .fit import FOLDS, Choice, winner
from .fusion import Member


def table(
    paths: Sequence[Path],
    files: Sequence[Results],
    members: Sequence[Member],
    images: int,
    truth: Truth | None,
    was_fitted: bool,
) -> Iterator[str]:
    """A row for each input, and a last one for the result."""
    width, merits = max(len(str(path)) for path in paths), []
    weights = [*(f'{member.weight:g}' for member in members), '']
    scored = '     mAP    AP50' * (truth is not None)
    yield f'{"":{width}}  detections{scored}  {"images":>17}  weight'
    for path, results, weight in zip(paths, files, weights):
        if truth is not None:
            merits.append(_score(results, truth))
            scored = '{:8.4f}{:8.4f}'.format(*merits[-1])
        covered = f'{len(np.unique(results.images)):,} of {images:,}'
        row = f'{path!s:{width}}  {len(results.scores):>10,}{scored}  {covered:>17}  {weight:>6}'
        yield row.rstrip()
    if merits and not was_fitted and merits[-1][0] < max(merits)[0] - 0.00005:
        yield 'The result is below the best input. --save-fit finds weights that suit these files.'


def gaps(paths: Sequence[Path], covered: Coverage) -> Iterator[str]:
    """The images that a file lacks and another has, and what was made of that."""
    in_any = covered.has.any(0)
    for path, has, has_say in zip(paths, *covered):
        if has.sum() < in_any.sum():
            verdict = 'The other files decide the rest alone'
            if has_say.all():
                verdict = (
                    'It counts as having found nothing in the rest, which lowers the scores there. '
                    'If it was not run on them, give --missing-images skip'
                )
            yield f'{path} covers {has.sum():,} of {in_any.sum():,} images. {verdict}.'


def held_out(choices: Sequence[Choice], path: Path) -> Iterator[str]:
    yield ''
    yield f'mAP gain over the best file, held out ({FOLDS} folds), with its 95% interval:'
    width = max(len(choice.name) for choice in choices)
    for name, _, gain, (low, high), _ in choices[1:]:
        yield f'  {name:{width}}  {gain:+.4f}  ({low:+.4f} to {high:+.4f})'
    yield f'Used, and saved in {path}: {winner(choices).name}.'


def _score(results: Results, truth: Truth) -> tuple[float, float]:
    """mAP and AP50."""
    if truth.crowds.all():
        raise InputError(f'{truth.path}: the ground truth has no objects, so mAP is undefined')
    trials = trials_of(results, truth)
    outcome, everything = trials.outcome(trials.start, coco=True), np.ones(trials.images)
    mean_ap, ap50 = (MeanAP(flag).scorer(trials, outcome)(everything)[0] for flag in (False, True))
    return mean_ap, ap50
