"""report.html: one file, with no script and nothing to fetch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...coco_map import import_extra
from ..score.kernels import OBJECTS
from ..score.objectives import f1, precision, recall
from ..search.profiles import CONFIDENCES, FATES
from ..search.result import Result
from .summary import verdict

_FATE_TITLES = (
    'No box near it, even at a far lower score',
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


def report_html(result: Result, origin: Mapping[str, str], test_cfg: str) -> str:
    jinja2 = import_extra('jinja2')
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    losses = [
        (title, result.before.losses[fate], result.after.losses[fate])
        for fate, title in zip(FATES, _FATE_TITLES)
    ]
    return environment.get_template('page.html').render(
        result=result,
        origin=origin,
        verdict=verdict(result),
        test_cfg=test_cfg,
        heatmap=_heatmap(result),
        losses=losses,
        most_lost=max(1, *(max(counts) for _, *counts in losses[:-1])),
        classes=list(_classes(result)),
    )


def _heatmap(result: Result) -> list[list[dict[str, Any]]]:
    grid = result.grid
    width = len(grid.columns.labels)
    scores = np.array([cell.score for cell in grid.cells[: width * len(grid.rows.labels)]])
    # By rank: a few very bad cells would leave all the others one colour.
    behind = abs(scores - scores[grid.best])
    shades = 1 - np.searchsorted(np.sort(behind), behind) / max(len(scores) - 1, 1)
    stops = np.linspace(0, 1, len(_RAMP))
    colours = np.transpose([np.interp(shades**2, stops, channel) for channel in _RAMP.T])
    cells = [
        dict(
            score=score,
            colour='#{:02x}{:02x}{:02x}'.format(*colour.astype(int)),
            dark=colour[1] < 140,
            best=index == grid.best,
        )
        for index, (score, colour) in enumerate(zip(scores, colours))
    ]
    return [cells[start : start + width] for start in range(0, len(cells), width)]


def _classes(result: Result) -> Iterator[dict[str, Any]]:
    """All classes together, and then each that has objects."""
    present = np.flatnonzero(result.trials.objects()).tolist()
    for label in (None, *present):
        labels = slice(None) if label is None else slice(label, label + 1)
        sides = []
        for profile in (result.before, result.after):
            counts, curves = profile.counts[labels].sum(0), profile.curves[:, labels].sum(1)
            thresholds = np.unique(profile.conf_thr[labels])
            # Precision has no value where nothing is detected.
            drawn = curves[:, :2].sum(1) > 0
            sides.append(
                dict(
                    conf_thr=thresholds[0] if len(thresholds) == 1 and thresholds[0] >= 0 else None,
                    cap=None if label is None else profile.max_per_class[label],
                    figures=[float(figure(counts)) for figure in (precision, recall, f1)],
                    lines=[
                        _points(CONFIDENCES[drawn], precision(curves[drawn])),
                        *(_points(CONFIDENCES, figure(curves)) for figure in (recall, f1)),
                    ],
                )
            )
        name = 'All classes, pooled' if label is None else result.trials.class_names[label]
        yield dict(name=name, objects=int(counts[OBJECTS]), before=sides[0], after=sides[1])


def _points(x: np.ndarray, y: np.ndarray) -> str:
    """In the 200 by 100 units of a chart."""
    return ' '.join(f'{200 * a:.0f},{100 - 100 * b:.1f}' for a, b in zip(x, y))
