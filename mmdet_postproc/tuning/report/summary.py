"""A result for the terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

from ..search.result import Choice, Result
from .words import outline

_WIDTH = 100
_row = '{:<40}{:>9}{:>10}{:>11}{:>8}{}'.format


def summary(result: Result) -> str:
    trials, before, after = result.trials, result.before, result.after
    lines = [
        f'{result.objective.title} on {trials.images:,} images with {len(trials.object_labels):,} '
        f'objects; {len(result.grid.cells):,} cells, {result.plan.folds} folds'
    ]
    for choice, (name, sentences) in zip((result, result.operating_point), outline(result)):
        assert choice is not None
        lines += ['', name, *(_wrapped(each, '  ') for each in sentences), '', *_table(choice)]
    lines += [
        '',
        f'COCO mAP: {before.mean_ap:.4f} before, {after.mean_ap:.4f} after. '
        f'AP50: {before.ap50:.4f} before, {after.ap50:.4f} after.',
        *(_wrapped(note, '') for note in result.notes),
    ]
    return '\n'.join(lines)


def _table(choice: Choice) -> Iterator[str]:
    title = f'  {choice.objective.reported.title}'
    yield _row(title, 'fitted', 'held out', 'precision', 'recall', '')
    for step in choice.steps:
        scores = (f'{score:.4f}' for score in (step.fitted, step.held_out))
        pair = (f'{step.held_out_pooled[name]:.3f}' for name in ('precision', 'recall'))
        yield _row(f'  {step.title}', *scores, *pair, '  <- chosen' * (step is choice.chosen))


def _wrapped(text: str, indent: str) -> str:
    """A class's name may hold characters that a terminal would obey."""
    text = ''.join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    return textwrap.TextWrapper(_WIDTH, indent, f'{indent}  ', break_on_hyphens=False).fill(text)
