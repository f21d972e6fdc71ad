"""The order of the stages that follow decoding. Heads, TTA, the tuner and ensembles all run this.

max_candidates -> fuse -> drop non-finite -> min_bbox_size -> consensus -> suppress -> vote ->
box_correction -> calibration -> conf_thr -> max_per_class -> max_per_img. Voting, the correction
and calibration change no ranking, so they run last, on the fewest boxes.
"""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from ..errors import InputError
from .candidates import Candidates, Detections, log_non_finite_once
from .correct import corrected
from .fuse import fuse
from .kernels.limit import usable_rows
from .options.settings import Stages
from .suppress import require_upright, rescored, suppress, voted


def run(
    candidates: Candidates,
    stages: Stages,
    with_nms: bool = True,
    weights: Sequence[float] | None = None,
    device: Any = 'cpu',
) -> Detections:
    """Turn one image's candidates into detections, sorted by falling score.

    Without ``with_nms`` it stops before suppression and keeps the candidates' order. ``weights``
    has an entry for each of ``candidates.sources``. ``device`` is where mmcv's own methods run.
    """
    candidates.check(weights)
    if len(candidates.scores) > stages.max_candidates:
        rows = strongest(candidates, stages.max_candidates)
        kept = run(candidates.take(rows), stages, with_nms, weights, device)
        return kept._replace(rows=rows[kept.rows])
    found, usable = _usable(candidates, stages)
    if stages.consensus and len(usable):
        found = found._replace(scores=rescored(found, stages.consensus))
    if not with_nms or len(usable) == 0:
        return Detections(found.boxes, found.scores, found.labels, usable)
    _check_labels(found.labels, stages.label_bound)
    rows, boxes, scores = suppress(found, stages, weights, device)
    if stages.voting is not None:
        boxes = voted(boxes, rows, found, stages.voting)
    labels = found.labels[rows]
    if stages.box_correction is not None:
        require_upright(found, 'box_correction')
        boxes = corrected(boxes, labels, stages.box_correction, candidates.image_size)
    if stages.calibration is not None:
        scores = stages.calibration(scores)
    return Detections(boxes, scores, labels, usable[rows])


def _usable(candidates: Candidates, stages: Stages) -> tuple[Candidates, np.ndarray]:
    """The finite, large enough candidates with their fused scores, and their rows."""
    boxes, scores, labels, factors, sizes, sources, _, _ = candidates
    scores = fuse(scores, factors, stages.fusion)
    min_size = -np.inf if stages.min_bbox_size is None else stages.min_bbox_size
    rows, all_finite = usable_rows(boxes, scores, boxes if sizes is None else sizes, min_size)
    if not all_finite:
        log_non_finite_once()
    found = Candidates(boxes, scores, labels, sources=sources)
    return found if len(rows) == len(scores) else found.take(rows), rows


def strongest(candidates: Candidates, count: int) -> np.ndarray:
    """The rows, rising, of the ``count`` candidates with the highest score * factor.

    The fusion has no say, so that the tuner can try every fusion on the same few candidates.
    """
    scores, factors = candidates.scores, candidates.factors
    if not 0 < count < len(scores):
        return np.arange(min(count, len(scores)))
    strength = scores if factors is None else scores * factors
    strength = np.where(np.isfinite(strength), strength, -np.inf)
    least = np.partition(strength, -count)[-count]
    above, tied = np.flatnonzero(strength > least), np.flatnonzero(strength == least)
    return np.sort(np.concatenate((above, tied[: count - len(above)])))


def _check_labels(labels: np.ndarray, bound: int | None) -> None:
    if bound is not None and not 0 <= labels.min() <= labels.max() < bound:
        raise InputError(
            f'per-class options need labels from 0 to {bound - 1}, '
            f'but these run from {labels.min()} to {labels.max()}'
        )
