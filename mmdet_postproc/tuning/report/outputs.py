"""The files that a search writes to the work folder."""

from __future__ import annotations

import csv
import dataclasses
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Callable, NamedTuple

import numpy as np

from ...files import replace_together
from ..score.kernels import OBJECTS
from ..score.objectives import f1, pooled, precision, recall
from ..score.trials import Setting
from ..search.result import SettingProfile, StepComparison, TargetStatus, TuningResult
from ..work_dir import OUTPUTS
from .page import report_html


class Origin(NamedTuple):
    """The inputs of a run, as the output files need them."""

    #: The command's inputs, for the page and for results.json.
    inputs: dict[str, str]
    #: What later commands read from results.json.
    record: Mapping[str, object]
    config_text: Callable[[Setting], str]
    image_paths: Sequence[str]


def write(work_dir: Path, result: TuningResult, origin: Origin) -> None:
    """Replace all output files together."""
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


def _json(value: object, indent: int | None = None) -> str:
    return json.dumps(value, default=lambda other: np.asarray(other).tolist(), indent=indent)


def _results(result: TuningResult) -> dict[str, object]:
    best, point, errors = result.grid.cells[result.grid.best], result.operating_point, None
    if result.calibration is not None:
        errors = {side: bins.error for side, bins in result.calibration._asdict().items()}
    return {
        'images': result.trials.images,
        'plan': dataclasses.asdict(result.plan),
        **_comparison(result),
        'calibration_error': errors,
        'operating_point': None if point is None else _comparison(point),
        'notes': result.notes,
        'best_cell': {**best.fields, 'score': best.score, 'edges': result.grid.edges},
        'before': _profile(result.before, result.trials.class_names),
        'after': _profile(result.after, result.trials.class_names),
    }


def _comparison(comparison: StepComparison) -> dict[str, object]:
    fields = ('name', 'title', 'test_cfg', 'fitted', 'held_out', 'held_out_pooled')
    return {
        'score': {
            'name': comparison.objective.title,
            'start': comparison.steps[0].fitted,
            'baseline': comparison.baseline.fitted,
            'fitted': comparison.chosen.fitted,
            'cross_validated': comparison.chosen.held_out,
            'gain': comparison.gain,
            'gain_interval': comparison.interval,
        },
        'kept_start': comparison.kept_start,
        'test_cfg': comparison.test_cfg,
        'baseline_step': comparison.baseline.name,
        'best_step': comparison.best.name,
        'promises': [_target(status) for status in comparison.precision_targets],
        'steps': [{key: getattr(step, key) for key in fields} for step in comparison.steps],
    }


def _target(status: TargetStatus) -> dict[str, object]:
    return dict(
        class_name=status.class_name,
        target=status.target,
        objects=status.objects,
        assured=status.lower_bound,
        held_out_precision=status.held_out_precision,
        held_out_recall=status.held_out_recall,
        promised=status.is_met,
    )


def _profile(profile: SettingProfile, names: Iterable[str]) -> dict[str, object]:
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


def _grid_csv(result: TuningResult) -> str:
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
