"""A result for the terminal."""

from __future__ import annotations

import textwrap

from ..search.result import Result
from .words import outline

_WIDTH = 100
#: Longer changes, as with a threshold for each of a thousand classes, are left to the file.
_MAX_LINES = 60


def summary(result: Result) -> str:
    """For each config: what was chosen, its held-out gain, and the lines that set it."""
    trials, before, after = result.trials, result.before, result.after
    objects = len(trials.object_labels)
    lines = [f'{result.objective.title} on {trials.images:,} images with {objects:,} objects']
    for name, sentences in outline(result):
        lines += ['', name, *(_wrapped(each, '  ') for each in sentences)]
        changes = result.changed_lines.get(name)
        if changes and changes.count('\n') < _MAX_LINES:
            lines += ['', changes]
        elif changes:
            lines.append(f'  The changed lines are too many to show here: see {name}.')
    on_all = (
        f'COCO mAP on all these images: {before.mean_ap:.4f} for the {result.steps[0].title}, and '
        f'{after.mean_ap:.4f} for tuned.py.'
    )
    return '\n'.join([*lines, '', *(_wrapped(note, '') for note in (on_all, *result.notes))])


def _wrapped(text: str, indent: str) -> str:
    """A class's name may hold characters that a terminal would obey."""
    text = ''.join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    return textwrap.TextWrapper(_WIDTH, indent, f'{indent}  ', break_on_hyphens=False).fill(text)
