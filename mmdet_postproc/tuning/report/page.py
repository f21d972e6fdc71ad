"""report.html: a self-contained page without scripts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from ...core.config.traits import UNLIMITED
from ...extras import import_extra
from ..calibration import Reliability
from ..literal import literal
from ..score.kernels import OBJECTS
from ..score.objectives import F1, POOLED, MeanAP, precision, recall
from ..search.calibrate import MIN_RELIABILITY_SCORE
from ..search.profiles import CONFIDENCES, LOSS_STAGES
from ..search.result import StepComparison, TuningResult
from .configs import labelled
from .pictures import pictures
from .summary_text import about_scores, outline

_LOSS_TITLES = (
    'No matching box, even at a far lower score',
    'Threshold (score_thr)',
    'Top-k (nms_pre)',
    'Size (min_bbox_size)',
    'Suppression',
    'Final threshold (conf_thr)',
    'Caps (max_per_class, max_per_img)',
    'Found',
)
# From the worst cell to the best. Lightness falls steadily, so it reads without colour too.
_RAMP = np.array([(247, 250, 252), (198, 224, 238), (110, 174, 214), (34, 112, 178), (10, 52, 110)])


def report_html(result: TuningResult, inputs: Mapping[str, str], image_paths: Sequence[str]) -> str:
    jinja2 = import_extra('jinja2')
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    losses = [
        (title, result.before.losses[stage], result.after.losses[stage])
        for stage, title in zip(LOSS_STAGES, _LOSS_TITLES)
    ]
    in_use = result.operating_point or result
    configs = [
        dict(
            name=name,
            sentences=sentences,
            choice=comparison,
            text=literal(labelled(comparison.test_cfg)),
        )
        for comparison, (name, sentences) in zip((result, in_use), outline(result))
    ]
    f_score = F1(result.plan.beta or 1.0)
    return environment.get_template('page.html').render(
        result=result,
        inputs=inputs,
        configs=configs,
        about_scores=list(about_scores(result)),
        pooled=POOLED,
        map_averaging=MeanAP.averaging,
        f_score=f_score.title,
        in_use=in_use,
        pictures=pictures(result.trials, in_use, image_paths),
        reliability=result.calibration and list(map(_bins, result.calibration)),
        min_score=MIN_RELIABILITY_SCORE,
        heatmap=_heatmap(result),
        losses=losses,
        max_lost=max(1, *(max(counts) for _, *counts in losses[:-1])),
        classes=list(_classes(result, in_use, f_score)),
    )


def _heatmap(result: TuningResult) -> list[list[dict[str, object]]]:
    grid = result.grid
    width = len(grid.columns.labels)
    shown = grid.cells[: width * len(grid.rows.labels)]
    merits = np.array([cell.merit for cell in shown])
    # Colour by rank, or a few very bad cells would compress the scale for all others.
    gaps = merits[grid.best] - merits
    shades = 1 - np.searchsorted(np.sort(gaps), gaps) / max(len(shown) - 1, 1)
    stops = np.linspace(0, 1, len(_RAMP))
    colours = np.transpose([np.interp(shades**2, stops, channel) for channel in _RAMP.T])
    cells = [
        dict(
            score=cell.score,
            misses_target=result.has_precision_target and cell.merit < 0,
            colour='#{:02x}{:02x}{:02x}'.format(*colour.astype(int)),
            dark=colour[1] < 140,
            best=index == grid.best,
        )
        for index, (cell, colour) in enumerate(zip(shown, colours))
    ]
    return [cells[start : start + width] for start in range(0, len(cells), width)]


def _bins(bins: Reliability) -> list[dict[str, float]]:
    """The points of a reliability diagram, with areas proportional to their counts."""
    used = bins.counts > 0
    radii = 1.2 + 4 * np.sqrt(bins.counts / max(bins.counts.sum(), 1))
    rows = zip(*(column[used].tolist() for column in (*bins, radii)))
    return [dict(zip(('score', 'precision', 'count', 'radius'), row)) for row in rows]


def _classes(
    result: TuningResult, in_use: StepComparison, f_score: F1
) -> Iterator[dict[str, object]]:
    """The curves of all classes pooled, and then of each class that has objects."""
    present = np.flatnonzero(result.trials.objects()).tolist()
    sources = [
        (profile, step, result.trials.stages(step.test_cfg).limits)
        for profile, step in ((result.before, in_use.baseline), (result.after, in_use.chosen))
    ]
    figures = precision, recall, f_score.of_class
    for label in (None, *present):
        labels = slice(None) if label is None else slice(label, label + 1)
        sides = []
        for profile, step, limits in sources:
            counts, curves = step.counts[labels].sum(0), profile.curves[:, labels].sum(1)
            thresholds = np.unique(np.broadcast_to(limits.conf_thr, len(step.counts))[labels])
            caps = set(limits.max_per_class[labels].tolist())
            # Precision is undefined where nothing is detected.
            drawn = curves[:, :2].sum(1) > 0
            sides.append(
                dict(
                    conf_thr=thresholds[0] if len(thresholds) == 1 and thresholds[0] >= 0 else None,
                    cap=min(caps) if len(caps) == 1 and UNLIMITED not in caps else None,
                    figures=[float(figure(counts)) for figure in figures],
                    lines=[
                        _points(CONFIDENCES[drawn], precision(curves[drawn])),
                        *(_points(CONFIDENCES, figure(curves)) for figure in figures[1:]),
                    ],
                )
            )
        name = 'All classes, pooled' if label is None else result.trials.class_names[label]
        yield dict(name=name, objects=int(counts[OBJECTS]), before=sides[0], after=sides[1])


def _points(x: np.ndarray, y: np.ndarray) -> str:
    """SVG polyline points in a chart of 200 by 100 units."""
    return ' '.join(f'{200 * a:.0f},{100 - 100 * b:.1f}' for a, b in zip(x, y))
