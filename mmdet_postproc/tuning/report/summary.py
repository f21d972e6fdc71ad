"""A result in a few lines of text."""

from __future__ import annotations

from ..search.result import Result


def verdict(result: Result) -> str:
    low, high = result.interval
    gain = f'{result.gain:+.4f} (95% interval {low:+.4f} to {high:+.4f})'
    if result.kept_start:
        return f'Kept the starting config, which the search did not beat. Held-out gain: {gain}.'
    return f'Held-out gain over the starting config: {gain}.'


def summary(result: Result) -> str:
    trials, row = result.trials, '{:<34}{:>9}{:>10}{}'.format
    lines = [
        f'{result.objective.title} on {trials.images:,} images with {len(trials.object_labels):,} '
        f'objects; {len(result.grid.cells):,} cells, {result.plan.folds} folds',
        '',
        row('', 'fitted', 'held out', ''),
    ]
    for step in result.steps:
        mark = '  <- tuned.py' * (step is result.chosen)
        lines.append(row(step.title, f'{step.fitted:.4f}', f'{step.held_out:.4f}', mark))
    lines += [
        '',
        verdict(result),
        f'COCO mAP: {result.before.mean_ap:.4f} before, {result.after.mean_ap:.4f} after.',
        *result.notes,
    ]
    return '\n'.join(lines)
