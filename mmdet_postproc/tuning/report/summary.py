"""The summary that the terminal shows."""

from __future__ import annotations

import textwrap

from ..search.result import TuningResult
from .summary_text import outline

_WIDTH = 100
#: Longer changes, such as thresholds for a thousand classes, are only written to the file.
_MAX_LINES = 60


def summary(result: TuningResult) -> str:
    """For each config: what was chosen, its held-out gain, and the lines that set it."""
    trials, before, after = result.trials, result.before, result.after
    objects = len(trials.object_labels)
    lines = [f'{result.objective.title} on {trials.images:,} images with {objects:,} objects']
    for name, sentences in outline(result):
        lines += ['', name, *(_wrapped(sentence, '  ') for sentence in sentences)]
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
    """Wrap text, escaping any terminal control characters in class names."""
    text = ''.join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    return textwrap.TextWrapper(_WIDTH, indent, f'{indent}  ', break_on_hyphens=False).fill(text)
