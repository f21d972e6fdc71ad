"""Fusing the detections of several models, image by image, with the pipeline."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterable, Iterator, NamedTuple, Sequence

import numpy as np
from tqdm import tqdm

from ..coco_files import Results
from ..coco_files.matching import overlaps
from ..core import pipeline
from ..core.instances import Instances, concatenate, pool
from ..core.stages.calibration import ScoreMap
from ..core.stages.order import Stages
from ..runtime.annotations import rows_by_image

_SAME_OBJECT_IOU = 0.5


class Member(NamedTuple):
    """One file's weight and calibration."""

    weight: float = 1.0
    #: As ``postproc.calibration``.
    calibration: Sequence[Sequence[float]] = ()


class Ensemble:
    """Results files that can be fused under any weights.

    Args:
        models: The detections of each file.
        was_run: (files, images) bool, from ``Coverage``.
        stages: The fusion method and the limits.
        min_score: Inputs with lower scores are dropped.
        is_fitted: Whether to skip suppression when only one weight is non-zero. Fusing a single
            file would merge its own boxes, which can lower its mAP.
    """

    def __init__(
        self,
        models: Sequence[Results],
        was_run: np.ndarray,
        stages: Stages,
        min_score: float,
        is_fitted: bool = False,
    ) -> None:
        self._for_one_file = replace(stages, suppression=None) if is_fitted else stages
        self.models, self._was_run, self._stages = models, was_run, stages
        self._pooled = pool(
            [Instances(m.corners(), m.scores.astype(np.float32), m.categories) for m in models]
        )
        images = np.concatenate([model.images for model in models])
        self._rows = rows_by_image(images, was_run.shape[1])
        self._usable = np.concatenate([~(model.scores < min_score) for model in models])

    def detections(self, members: Sequence[Member], images: Iterable[int]) -> Iterator[Instances]:
        """Yield each image's fused detections. Their ``indices`` count through all the files."""
        weights, sources = np.array([member.weight for member in members]), self._pooled.sources
        with np.errstate(invalid='ignore'):  # the pipeline drops what is not finite
            scores = np.concatenate(
                [
                    ScoreMap(member.calibration)(model.scores)
                    for member, model in zip(members, self.models)
                ]
            )
        stages = self._for_one_file if np.count_nonzero(weights) == 1 else self._stages
        method = stages.method
        if method is None or method.type != 'wbf':
            scores *= (weights / weights.max()).astype(np.float32)[sources]
        pooled, usable = self._pooled.replace(scores=scores), self._usable & (weights > 0)[sources]
        for image in images:
            rows = self._rows[image][usable[self._rows[image]]]
            image_weights = (weights * self._was_run[:, image]).tolist() if len(rows) else None
            kept = pipeline.run(pooled[rows], stages, weights=image_weights)
            yield kept.replace(indices=rows[kept.indices])

    def results(self, members: Sequence[Member]) -> Results:
        """Fuse all images. Values that fusion does not change keep their full precision."""
        images = tqdm(range(len(self._rows)), desc='Fusing', unit=' images', delay=1, leave=False)
        parts = list(self.detections(members, images))
        if not parts:
            return self.models[0]
        kept = concatenate(parts)
        corners, scores, rows = kept.boxes, kept.scores, kept.indices
        del parts, kept
        fused = Results._make(np.concatenate(field)[rows] for field in zip(*self.models))
        moved = (corners != self._pooled.boxes[rows]).any(1)
        fused.boxes[moved] = _as_coco(corners[moved].astype(np.float64))
        rescored = scores != self._pooled.scores[rows]
        fused.scores[rescored] = _rounded(scores[rescored].astype(np.float64))
        keys = [frozenset().union(*filter(None, model.extras)) for model in self.models]
        if len(set(keys)) > 1:
            self._fill_extras(fused)
        return fused

    def _fill_extras(self, fused: Results) -> None:
        """Fill in extra keys that a fused box lacks from the best-overlapping box that has them."""
        inputs = Results._make(map(np.concatenate, zip(*self.models)))
        has_extras = inputs.extras.astype(bool)
        for fused_rows, rows in zip(rows_by_image(fused.images, len(self._rows)), self._rows):
            sources = inputs.take(rows[has_extras[rows]])
            for row in fused_rows:
                ious = overlaps(fused.boxes[row, None], sources.boxes)[0]
                near = np.flatnonzero(
                    (ious > _SAME_OBJECT_IOU) & (sources.categories == fused.categories[row])
                )
                for extra in sources.extras[near[np.argsort(-ious[near], kind='stable')]]:
                    fused.extras[row] = {**extra, **(fused.extras[row] or {})}


def _as_coco(corners: np.ndarray) -> np.ndarray:
    size = np.maximum(np.abs(corners).max(1, keepdims=True), 1)
    return _rounded(np.concatenate((corners[:, :2], corners[:, 2:] - corners[:, :2]), 1), size)


def _rounded(values: np.ndarray, size: np.ndarray | None = None) -> np.ndarray:
    """Round to float32's precision at the magnitude ``size``, by default that of the values."""
    size = np.maximum(values if size is None else size, 1e-15)
    scale = 10 ** np.maximum(6 - np.floor(np.log10(size)), 0)
    return np.rint(values * scale) / scale
