"""Example images with their true positives, false positives and missed objects."""

from __future__ import annotations

import base64
import io
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...runtime.common import OBJECT
from .. import refinement
from ..collect.shards import Image, Shard
from ..score.trials import Setting, Trials
from ..search.result import StepComparison

_SIDE = 640
#: More boxes would make a picture unreadable and the page large.
_MAX_BOXES = 300


class Box(NamedTuple):
    kind: str  # 'found', 'wrong' or 'missed'
    label: str
    x: float
    y: float
    width: float
    height: float


class Panel(NamedTuple):
    counts: dict[str, int]
    boxes: list[Box]


class Picture(NamedTuple):
    title: str
    name: str
    #: A JPEG as a data URI, or None where the file cannot be read.
    uri: str | None
    size: tuple[float, float]
    before: Panel
    after: Panel


def pictures(trials: Trials, comparison: StepComparison, paths: Sequence[str]) -> list[Picture]:
    """The most improved image, the median one, and the least improved."""
    images = np.unique(trials.object_images)
    change = (comparison.chosen.fp_minus_tp - comparison.baseline.fp_minus_tp)[images]
    ranked = images[np.argsort(change, kind='stable')]
    examples = ranked[[0, len(ranked) // 2, -1]]
    result = []
    for title, index in zip(('Most improved', 'Typical', 'Least improved'), examples):
        image, steps = trials.store.image(index), (comparison.baseline, comparison.chosen)
        before, after = (_panel(trials, image, step.test_cfg) for step in steps)
        ends = [(box.x + box.width, box.y + box.height) for box in (*before.boxes, *after.boxes)]
        uri, size = _photo(paths[index]) or (None, tuple(np.max([(1, 1), *ends], 0)))
        result.append(Picture(title, os.path.basename(paths[index]), uri, size, before, after))
    return result


def _panel(trials: Trials, image: Image, setting: Setting) -> Panel:
    detections, truth = refinement.run(image.candidates, trials.stages(setting)), image.truth
    outcome, is_detected = trials.match(Shard.of(0, [image]), [detections])
    names, missed = trials.class_names, ~is_detected & (truth.kinds == OBJECT)
    boxes = [
        Box('missed', names[label], *box)
        for box, label in zip(truth.boxes[missed].tolist(), truth.labels[missed])
    ]
    for (x1, y1, x2, y2), score, label, iou in zip(
        detections.boxes.tolist(), detections.scores, detections.labels, outcome.ious
    ):
        if iou >= 0:
            kind = 'found' if iou > 0 else 'wrong'
            boxes.append(Box(kind, f'{names[label]} {score:.2f}', x1, y1, x2 - x1, y2 - y1))
    kinds = [box.kind for box in boxes]
    counts = {kind: kinds.count(kind) for kind in ('found', 'missed', 'wrong')}
    return Panel(counts, boxes[:_MAX_BOXES])


def _photo(path: str) -> tuple[str, tuple[float, float]] | None:
    """A JPEG thumbnail and the original size, with the EXIF orientation applied as in mmcv."""
    from PIL import Image, ImageOps

    content = io.BytesIO()
    try:
        with Image.open(path) as file:
            photo = ImageOps.exif_transpose(file)
            if photo.mode in ('I', 'I;16', 'I;16B', 'F'):  # converting would clip them to white
                levels = np.asarray(photo, np.float32)
                photo = Image.fromarray((255 * levels / max(levels.max(), 1e-9)).astype(np.uint8))
            photo = photo.convert('RGB')
    except (OSError, ValueError, Image.DecompressionBombError):
        return None
    size = photo.size
    photo.thumbnail((_SIDE, _SIDE))
    photo.save(content, 'JPEG', quality=80)
    return 'data:image/jpeg;base64,' + base64.b64encode(content.getvalue()).decode(), size
