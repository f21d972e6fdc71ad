"""The files that a search leaves in the work folder."""

from __future__ import annotations

import csv
import dataclasses
import io
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Callable, NamedTuple

import numpy as np

from ...files import replace_together
from ..score.kernels import OBJECTS
from ..score.objectives import f1, pooled, precision, recall
from ..score.trials import Setting
from ..search.result import Choice, Profile, Result
from ..work_dir import OUTPUTS
from .page import report_html


class Origin(NamedTuple):
    """What was tuned."""

    #: The command's inputs, for the page and for results.json.
    inputs: dict[str, str]
    #: What later commands read from results.json.
    record: dict[str, Any]
    config_text: Callable[[Setting], str]
    image_paths: Sequence[str]


def write(work_dir: Path, result: Result, origin: Origin) -> None:
    point = result.operating_point
    texts = (
        origin.config_text(result.test_cfg),
        None if point is None else origin.config_text(point.test_cfg),
        _json({**origin.inputs, **_results(result), **origin.record}, indent=1) + '\n',
        _grid_csv(result),
        report_html(result, origin.inputs, origin.image_paths),
    )
    contents = (None if text is None else text.encode(errors='backslashreplace') for text in texts)
    replace_together(dict(zip((work_dir / name for name in OUTPUTS), contents)))


def _json(value: Any, **style: Any) -> str:
    return json.dumps(value, default=lambda other: np.asarray(other).tolist(), **style)


def _results(result: Result) -> dict[str, Any]:
    best, point, errors = result.grid.cells[result.grid.best], result.operating_point, None
    if result.calibration is not None:
        errors = {side: bins.error for side, bins in result.calibration._asdict().items()}
    return {
        'images': result.trials.images,
        'plan': dataclasses.asdict(result.plan),
        **_choice(result),
        'calibration_error': errors,
        'operating_point': None if point is None else _choice(point),
        'notes': result.notes,
        'best_cell': {**best.fields, 'score': best.score, 'edges': result.grid.edges},
        'before': _profile(result.before, result.trials.class_names),
        'after': _profile(result.after, result.trials.class_names),
    }


def _choice(choice: Choice) -> dict[str, Any]:
    shown = ('name', 'title', 'test_cfg', 'fitted', 'held_out', 'held_out_pooled')
    return {
        'score': {
            'name': choice.objective.title,
            'start': choice.steps[0].fitted,
            'baseline': choice.baseline.fitted,
            'fitted': choice.chosen.fitted,
            'cross_validated': choice.chosen.held_out,
            'gain': choice.gain,
            'gain_interval': choice.interval,
        },
        'kept_start': choice.kept_start,
        'test_cfg': choice.test_cfg,
        'baseline_step': choice.baseline.name,
        'best_step': choice.best.name,
        'promises': [dict(each._asdict(), promised=each.is_made) for each in choice.promises],
        'steps': [{key: getattr(step, key) for key in shown} for step in choice.steps],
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
