"""The files that a search leaves in the work folder."""

from __future__ import annotations

import csv
import dataclasses
import io
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError
from ...files import atomic_write
from ..literal import Labelled, literal
from ..score.kernels import OBJECTS
from ..score.objectives import f1, precision, recall
from ..score.trials import Setting, changed
from ..search.result import Profile, Result
from ..search.thresholds import pooled
from .page import report_html

NAMES = ('tuned.py', 'results.json', 'grid.csv', 'report.html')


def protect(work_dir: Path, inputs: Iterable[str | Path]) -> None:
    """Refuse a work folder in which an output would replace one of the inputs."""
    outputs = [work_dir / name for name in NAMES if (work_dir / name).exists()]
    for path in filter(os.path.exists, inputs):
        for output in filter(Path(path).samefile, outputs):
            raise InputError(
                f'{output} is an input of this run and would be overwritten: '
                'choose another --work-dir'
            )


def write(
    work_dir: Path, result: Result, settings: Mapping[str, Any], origin: Mapping[str, str]
) -> None:
    model = {**settings['model'], 'test_cfg': labelled(result)}
    texts = (
        config_text({**settings, 'model': model}),
        _json(_results(result, origin), indent=1) + '\n',
        _grid_csv(result),
        report_html(result, origin, literal(model['test_cfg'])),
    )
    for name, text in zip(NAMES, texts):
        with atomic_write(work_dir / name) as file:
            file.write(text.encode(errors='backslashreplace'))


def config_text(settings: Mapping[str, Any]) -> str:
    """A whole config in one file, so that it holds ``--cfg-options`` and can be moved."""
    lines = ['# Written by mmdet-postproc tune. The post-processing is in model.test_cfg.']
    for key in dict.fromkeys(('custom_imports', 'model', *settings)):
        lines.append(f'{key} = {literal(settings[key])}')
    return '\n'.join(lines) + '\n'


def labelled(result: Result) -> Setting:
    """The tuned ``test_cfg``, with a class's name beside its value."""
    own = result.test_cfg.get('postproc') or {}
    tables = {
        key: Labelled(own[key], result.trials.class_names)
        for key in ('conf_thr', 'max_per_class')
        if isinstance(own.get(key), list)
    }
    return changed(result.test_cfg, **tables)


def _json(value: Any, **style: Any) -> str:
    return json.dumps(value, default=lambda other: np.asarray(other).tolist(), **style)


def _results(result: Result, origin: Mapping[str, str]) -> dict[str, Any]:
    grid, start = result.grid, result.steps[0]
    best = grid.cells[grid.best]
    return {
        **origin,
        'images': result.trials.images,
        'plan': dataclasses.asdict(result.plan),
        'score': {
            'name': result.objective.title,
            'start': start.fitted,
            'fitted': result.best.fitted,
            'cross_validated': result.best.held_out,
            'gain': result.gain,
            'gain_interval': result.interval,
        },
        'kept_start': result.kept_start,
        'test_cfg': result.test_cfg,
        'notes': result.notes,
        'best_cell': {**best.fields, 'score': best.score, 'edges': grid.edges},
        'best_step': result.best.name,
        'steps': [step._asdict() for step in result.steps],
        'before': _profile(result.before, result.trials.class_names),
        'after': _profile(result.after, result.trials.class_names),
    }


def _profile(profile: Profile, names: Iterable[str]) -> dict[str, Any]:
    classes = [
        dict(
            name=name,
            objects=int(counts[OBJECTS]),
            conf_thr=float(str(conf_thr)) if conf_thr >= 0 else None,  # as float32 prints it
            max_per_class=cap,
            **{figure.__name__: float(figure(counts)) for figure in (precision, recall, f1)},
        )
        for name, counts, conf_thr, cap in zip(
            names, profile.counts, profile.conf_thr, profile.max_per_class
        )
    ]
    figures = dict(mAP=profile.mean_ap, AP50=profile.ap50, **pooled(profile.counts))
    return dict(figures, objects_lost=profile.losses, classes=classes)


def _grid_csv(result: Result) -> str:
    text, cells, key = io.StringIO(), result.grid.cells, result.plan.objective
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    present = np.flatnonzero(result.trials.objects())
    # No field starts with a class's name, so no spreadsheet takes one for a formula.
    by_class = [f'class {label}: {result.trials.class_names[label]}' for label in present]
    writer.writerow([*cells[0].fields, key, *by_class, 'test_cfg'])
    for cell in cells:
        scores = cell.class_scores[present].round(6).tolist()
        writer.writerow([*cell.fields.values(), cell.score, *scores, _json(cell.test_cfg)])
    return text.getvalue()
