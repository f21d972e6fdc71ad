"""The detections of several models, image by image through the pipeline."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Iterable, Iterator, NamedTuple, Sequence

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
    """How one file enters an ensemble."""

    weight: float = 1.0
    #: As ``postproc.calibration``.
    calibration: Sequence[Sequence[float]] = ()


class Ensemble:
    """Files that can be fused under any weights. ``has_say`` is ``Coverage``'s.

    With ``is_fitted``, weights that leave only one file give that file unfused. Fusing would merge
    its own boxes, which can make it worse.
    """

    def __init__(
        self,
        models: Sequence[Results],
        has_say: np.ndarray,
        stages: Stages,
        min_score: float,
        is_fitted: bool = False,
    ) -> None:
        self._for_one_file = replace(stages, suppression=None) if is_fitted else stages
        self.models, self._has_say, self._stages = models, has_say, stages
        self._pooled = pool(
            [Instances(m.corners(), m.scores.astype(np.float32), m.categories) for m in models]
        )
        images = np.concatenate([model.images for model in models])
        self._rows = rows_by_image(images, has_say.shape[1])
        self._usable = np.concatenate([~(model.scores < min_score) for model in models])

    def detections(self, members: Sequence[Member], images: Iterable[int]) -> Iterator[Instances]:
        """Those of each image. Their ``indices`` count through all the files."""
        weights, sources = np.array([member.weight for member in members]), self._pooled.sources
        with np.errstate(invalid='ignore'):  # the pipeline drops what is not finite
            scores = np.concatenate(
                [ScoreMap(m.calibration)(own.scores) for m, own in zip(members, self.models)]
            )
        stages = self._for_one_file if np.count_nonzero(weights) == 1 else self._stages
        method = stages.method
        if method is None or method.type != 'wbf':
            scores *= (weights / weights.max()).astype(np.float32)[sources]
        pooled, usable = self._pooled.replace(scores=scores), self._usable & (weights > 0)[sources]
        for image in images:
            rows = self._rows[image][usable[self._rows[image]]]
            own = (weights * self._has_say[:, image]).tolist() if len(rows) else None
            kept = pipeline.run(pooled[rows], stages, weights=own)
            yield kept.replace(indices=rows[kept.indices])

    def results(self, members: Sequence[Member]) -> Results:
        """The fused file. A number that fusion leaves as it is keeps all its digits."""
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
            self._borrow_extras(fused)
        return fused

    def _borrow_extras(self, fused: Results) -> None:
        """Where the best box's file lacks a key, take it from the nearest box that has it."""
        every = Results._make(map(np.concatenate, zip(*self.models)))
        has_extras = every.extras.astype(bool)
        for own, rows in zip(rows_by_image(fused.images, len(self._rows)), self._rows):
            donors = every.take(rows[has_extras[rows]])
            for row in own:
                ious = overlaps(fused.boxes[row, None], donors.boxes)[0]
                near = np.flatnonzero(
                    (ious > _SAME_OBJECT_IOU) & (donors.categories == fused.categories[row])
                )
                for extra in donors.extras[near[np.argsort(-ious[near], kind='stable')]]:
                    fused.extras[row] = {**extra, **(fused.extras[row] or {})}


def _as_coco(corners: np.ndarray) -> np.ndarray:
    size = np.maximum(np.abs(corners).max(1, keepdims=True), 1)
    return _rounded(np.concatenate((corners[:, :2], corners[:, 2:] - corners[:, :2]), 1), size)


def _rounded(values: np.ndarray, size: Any = None) -> np.ndarray:
    """Without the digits that float32 does not vouch for in a number of this size, or their own."""
    size = np.maximum(values if size is None else size, 1e-15)
    scale = 10 ** np.maximum(6 - np.floor(np.log10(size)), 0)
    return np.rint(values * scale) / scale
