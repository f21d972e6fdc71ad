"""Draw one scene for several post-processing variants, with their hits and misses."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from pycocotools.mask import iou

from ..runtime import Prediction
from .scenes import Scene

_MATCH_IOU = 0.5
_STYLES = {
    'correct detection': dict(edgecolor='#4cd964', linewidth=0.8, fill=False),
    'wrong detection': dict(edgecolor='#ffcc00', linewidth=1.2, linestyle='--', fill=False),
    'missed object': dict(edgecolor='#ff2d2d', linewidth=2.2, fill=False),
}


def save_picture(path: Path, scene: Scene, panels: Mapping[str, Prediction]) -> None:
    """Save ``scene`` once for each of ``panels``, which maps a title to its detections."""
    rows = math.ceil(len(panels) / 2)
    figure = Figure(figsize=(14, 6 * rows + 0.3), constrained_layout=True)
    figure.suptitle(
        f'A toy detector on a generated scene: its {len(scene.boxes)} best-scored boxes, '
        'as many as there are objects'
    )
    for axes, (title, detections) in zip(figure.subplots(rows, 2).flat, panels.items()):
        _draw_panel(axes, title, scene, detections)
    figure.savefig(path, dpi=140 / math.sqrt(rows))


def judge(scene: Scene, detections: Prediction) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the boxes of the correct detections, of the wrong ones and of the missed objects.

    Only the best detections count, as many as there are objects. Soft-NMS changes the scale of
    the scores, so any one score threshold would favour one side.
    """
    best = np.argsort(-detections.scores, kind='stable')[: len(scene.boxes)]
    boxes = detections.boxes[best]
    overlaps = iou(_xywh(boxes), _xywh(scene.boxes), [False] * len(scene.boxes))
    overlaps *= detections.labels[best, None] == scene.labels
    correct = np.zeros(len(boxes), dtype=bool)
    missed = np.ones(len(scene.boxes), dtype=bool)
    for index, overlap in enumerate(overlaps):
        available = overlap * missed
        if available.max() >= _MATCH_IOU:
            correct[index] = True
            missed[available.argmax()] = False
    return boxes[correct], boxes[~correct], scene.boxes[missed]


def _xywh(boxes: np.ndarray) -> np.ndarray:
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])


def _draw_panel(axes: Axes, title: str, scene: Scene, detections: Prediction) -> None:
    correct, wrong, missed = judge(scene, detections)
    axes.set_title(f'{title}: {len(correct)} found, {len(missed)} missed, {len(wrong)} wrong')
    # Faded, so that the boxes stand out from shapes of the same colours.
    axes.imshow(scene.image[..., ::-1] // 2)
    axes.set_axis_off()
    for boxes, style in zip((correct, wrong, missed), _STYLES.values()):
        for x1, y1, x2, y2 in boxes:
            axes.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, **style))
    legend = [Patch(label=kind, **style) for kind, style in _STYLES.items()]
    axes.legend(handles=legend, loc='upper center', bbox_to_anchor=(0.5, 0), ncol=len(legend))
