"""The detections of several models, image by image through the pipeline."""

from __future__ import annotations

from typing import Sequence

import numpy as np
from tqdm import tqdm

from ..coco_files import Results
from ..core import pipeline
from ..core.candidates import Candidates
from ..core.options import Stages


def fuse_results(
    models: Sequence[Results], weights: Sequence[float], stages: Stages, min_score: float
) -> Results:
    """A model that has nothing for an image still counts as having looked at it."""
    images, categories, boxes, scores, extras = map(np.concatenate, zip(*models))
    sources = np.repeat(np.arange(len(models)), [len(model.scores) for model in models])
    rows = np.flatnonzero(~(scores < min_score) & (np.array(weights)[sources] > 0))
    rows = rows[np.argsort(images[rows], kind='stable')]
    if stages.suppression is None or stages.suppression.type != 'wbf':
        scores *= (np.array(weights) / max(weights))[sources]
    with np.errstate(over='ignore', invalid='ignore'):  # the pipeline drops what is not finite
        boxes[:, 2:] += boxes[:, :2]
        pooled = Candidates(
            boxes.astype(np.float32), scores.astype(np.float32), categories, sources=sources
        )

    parts = []
    by_image = np.split(rows, np.flatnonzero(np.diff(images[rows])) + 1)
    for own in tqdm(by_image, desc='Fusing', unit=' images', delay=1, leave=False):
        kept = pipeline.run(pooled.take(own), stages, weights=weights)
        best, new = own[kept.rows], kept.scores.astype(np.float64).round(7)
        parts.append((images[best], kept.labels, _as_coco(kept.boxes), new, extras[best]))
    return Results._make(map(np.concatenate, zip(*parts)))


def _as_coco(corners: np.ndarray) -> np.ndarray:
    """x, y, width and height, without digits that float32 does not vouch for."""
    boxes = corners.astype(np.float64)
    digits = np.floor(np.log10(np.maximum(np.abs(boxes).max(1, keepdims=True), 1))) + 1
    boxes[:, 2:] -= boxes[:, :2]
    scale = 10 ** np.maximum(7 - digits, 0)
    return np.rint(boxes * scale) / scale
