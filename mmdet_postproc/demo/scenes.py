"""Seeded scenes of coloured shapes arranged in overlapping rows of one class."""

from __future__ import annotations

import json
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

_ANGLES = np.linspace(0, 2 * np.pi, 32, endpoint=False)
# Each outline touches all four sides of the unit square, so a shape's box is exact.
_OUTLINES = {
    'circle': (1 + np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1)) / 2,
    'square': np.array([(0, 0), (1, 0), (1, 1), (0, 1)]),
    'diamond': np.array([(0.5, 0), (1, 0.5), (0.5, 1), (0, 0.5)]),
    'peak': np.array([(0.5, 0), (1, 1), (0, 1)]),
    'funnel': np.array([(0, 0), (1, 0), (0.5, 1)]),
    'hourglass': np.array([(0, 0), (1, 0), (0.7, 0.5), (1, 1), (0, 1), (0.3, 0.5)]),
}
_COLOURS_BGR = {
    'red': (60, 60, 230),
    'orange': (30, 150, 250),
    'yellow': (60, 240, 240),
    'green': (70, 200, 60),
    'cyan': (230, 220, 50),
    'blue': (240, 100, 50),
    'purple': (220, 70, 190),
    'white': (235, 235, 235),
}
_KINDS = list(product(_COLOURS_BGR, _OUTLINES))
CLASSES = tuple(f'{colour} {shape}' for colour, shape in _KINDS)

_PIXELS_PER_ROW = 8000
_SIDES = (32, 84)
# Neighbours in a row are this fraction of a side apart, which is an IoU of about 0.65 to 0.35.
_STEPS = (0.2, 0.45)
# At most this fraction of a row is occluded by other rows, so that every object is visible.
_MAX_OCCLUSION = 0.15


class Scene(NamedTuple):
    image: np.ndarray  # (H, W, 3) uint8, BGR
    boxes: np.ndarray  # (N, 4) float32, x1 y1 x2 y2
    labels: np.ndarray  # (N,) int64, indices into CLASSES


def generate(rng: np.random.Generator, width: int, height: int) -> Scene:
    """Draw one scene, whose number of objects grows with its area."""
    image = rng.integers(30, 50, (height, width, 3), dtype=np.uint8)
    occupied = np.zeros((height, width), dtype=bool)
    boxes, labels = [], []
    for _ in range(2 * width * height // _PIXELS_PER_ROW):
        row = _place_row(rng, width, height)
        (left, top), (right, bottom) = row[:, :2].min(axis=0), row[:, 2:].max(axis=0)
        if occupied[top:bottom, left:right].mean() > _MAX_OCCLUSION:
            continue
        occupied[top:bottom, left:right] = True
        label = int(rng.integers(len(CLASSES)))
        for box in row:
            _draw(image, box, label)
            boxes.append(box)
            labels.append(label)
    return Scene(image, np.array(boxes, dtype=np.float32), np.array(labels, dtype=np.int64))


def write_coco(scenes: Sequence[Scene], folder: Path) -> Path:
    """Write the images and their annotation file into ``folder``, and return that file."""
    images: list[dict] = []
    objects: list[dict] = []
    for index, scene in enumerate(scenes):
        name = f'{index}.bmp'
        cv2.imwrite(str(folder / name), scene.image)
        height, width = scene.image.shape[:2]
        images.append(dict(id=index, file_name=name, width=width, height=height))
        for (x1, y1, x2, y2), label in zip(scene.boxes.tolist(), scene.labels.tolist()):
            objects.append(
                dict(
                    id=len(objects) + 1,  # pycocotools reads the id 0 as "not matched"
                    image_id=index,
                    category_id=label,
                    bbox=[x1, y1, x2 - x1, y2 - y1],
                    area=(x2 - x1) * (y2 - y1),
                    iscrowd=0,
                )
            )
    categories = [dict(id=label, name=name) for label, name in enumerate(CLASSES)]
    path = folder / 'annotations.json'
    path.write_text(
        json.dumps(dict(info={}, images=images, annotations=objects, categories=categories))
    )
    return path


def _place_row(rng: np.random.Generator, width: int, height: int) -> np.ndarray:
    """The (N, 4) integer boxes of one to three equal objects, side by side or one above another."""
    size = rng.uniform(*_SIDES) * rng.uniform(0.9, 1.1, 2)
    steps = rng.uniform(-0.08, 0.08, (rng.integers(1, 4), 2))
    steps[:, rng.integers(2)] = rng.uniform(*_STEPS, len(steps))
    corners = steps.cumsum(axis=0) * size
    corners -= corners.min(axis=0)
    max_corner = np.array([width, height]) - size
    corners = corners[(corners <= max_corner).all(axis=1)]
    corners += rng.random(2) * (max_corner - corners.max(axis=0))
    return np.hstack([corners, corners + size]).astype(int)


def _draw(image: np.ndarray, box: np.ndarray, label: int) -> None:
    """Paint a translucent shape with a solid edge, so that occluded shapes stay visible."""
    colour_name, shape = _KINDS[label]
    colour = _COLOURS_BGR[colour_name]
    outline = (box[:2] + _OUTLINES[shape] * (box[2:] - box[:2] - 1)).round().astype(np.int32)
    patch = image[box[1] : box[3], box[0] : box[2]]
    filled = cv2.fillPoly(patch.copy(), [(outline - box[:2]).astype(np.int32)], colour)
    patch[:] = cv2.addWeighted(patch, 0.6, filled, 0.4, 0)
    cv2.polylines(image, [outline], True, colour, 1, cv2.LINE_AA)
