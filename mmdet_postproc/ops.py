"""Suppression and fusion as plain functions. They need neither mmdet nor mmcv."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from .core import pipeline
from .core.box_units import NORMALISED_UP_TO, are_normalised
from .core.config import values
from .core.config.cache import cached
from .core.config.per_class import Classes
from .core.instances import Instances, as_array, check_count, log_non_finite_once, pool
from .core.stages.order import Stages
from .core.stages.suppression.arrays import fuse_boxes
from .core.stages.suppression.config import parse_nms
from .core.stages.suppression.stage import Suppression
from .core.tracing import outside_graphs
from .errors import InputError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike
    from torch import Tensor

__all__ = ['batched_nms', 'weighted_boxes_fusion']

_NOTHING = Instances(np.zeros((0, 4)), np.zeros(0), np.zeros(0, np.int64))


@outside_graphs
def batched_nms(
    boxes: Tensor | ArrayLike,
    scores: Tensor | ArrayLike,
    idxs: Tensor | ArrayLike | None,
    nms_cfg: Mapping[str, object] | None,
    class_agnostic: bool = False,
) -> tuple[Tensor, Tensor] | tuple[np.ndarray, np.ndarray]:
    """Suppress duplicates within each class: a drop-in for ``mmcv.ops.batched_nms``.

    Args:
        boxes: (n, 4) as x1, y1, x2, y2. A tensor on any device, or an array.
        scores: (n,).
        idxs: (n,) integer labels. Boxes of different values never suppress each other. None
            where they are not needed: with ``class_agnostic``, or without ``nms_cfg``.
        nms_cfg: as ``test_cfg.nms``, of any type. None only sorts.
        class_agnostic: ignore ``idxs``. The same key in ``nms_cfg`` takes precedence.

    Returns:
        ``dets``, the kept boxes with their new scores as a last column, by descending score, and
        ``keep``, their int64 indices. They are arrays or tensors as ``boxes`` is. Of equal scores
        the earlier comes first. Boxes with a non-finite value are dropped. With ``wbf``, ``keep``
        names the best member of each fused box.
    """
    score_array = _array(scores, np.float32)
    labels = np.zeros(score_array.shape, np.int64) if idxs is None else _labels(idxs)
    candidates = Instances(_array(boxes, np.float32), score_array, labels)
    if candidates.boxes.shape == (0,):
        candidates = candidates.replace(boxes=candidates.boxes.reshape(0, 4))
    threshold = nms_cfg.get('iou_threshold') if isinstance(nms_cfg, Mapping) else None
    classes = None
    if type(threshold) is not float and (
        isinstance(threshold, Mapping) or values.is_sequence(threshold)
    ):
        classes = int(candidates.labels.max(initial=0)) + 1
    stages = cached(_nms_stages, nms_cfg, classes, class_agnostic)
    method = stages.method
    if idxs is None and method is not None and (classes or not method.class_agnostic):
        raise InputError('idxs=None needs class_agnostic=True and one iou_threshold')
    device = getattr(boxes, 'device', 'cpu')
    result = pipeline.run(candidates, stages, device=device)
    dets = np.concatenate((result.boxes, result.scores[:, None]), 1)
    if not _is_tensor(boxes):
        return dets, result.indices

    import torch

    det_tensor, keep = torch.from_numpy(dets), torch.from_numpy(result.indices)
    if device != det_tensor.device:
        det_tensor, keep = det_tensor.to(device), keep.to(device)
    is_float32 = boxes.dtype == scores.dtype == torch.float32
    if is_float32 and not (boxes.requires_grad or scores.requires_grad):
        return det_tensor, keep
    # Take whatever suppression does not change from the inputs, to keep precision and gradients.
    dtype = torch.promote_types(boxes.dtype, scores.dtype)
    det_tensor = det_tensor.to(dtype)
    kind = method.type if method else 'nms'
    kept_boxes = det_tensor[:, :-1] if kind == 'wbf' or len(keep) == 0 else boxes[keep].to(dtype)
    kept_scores = scores[keep].to(dtype) if kind == 'nms' else det_tensor[:, -1]
    return torch.cat((kept_boxes, kept_scores[:, None]), 1), keep


@outside_graphs
def weighted_boxes_fusion(
    boxes_list: Sequence[Tensor | ArrayLike],
    scores_list: Sequence[Tensor | ArrayLike],
    labels_list: Sequence[Tensor | ArrayLike],
    weights: Sequence[float] | None = None,
    iou_thr: float = 0.55,
    skip_box_thr: float = 0.0,
    conf_type: str = 'avg',
    allows_overflow: bool = False,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fuse the detections of several models: a drop-in for ensemble-boxes' function.

    Args:
        boxes_list: for each model (n, 4) as x1, y1, x2, y2; lists, arrays or tensors. If most
            coordinates are within +-1.5 they count as normalised and are clipped to 0..1. Swapped
            corners are put in order, and boxes without area or with a non-finite value dropped.
        scores_list: for each model (n,).
        labels_list: for each model (n,) integer labels.
        weights: one for each model; all 1 if None.
        iou_thr: a box joins the cluster that it overlaps most, if by more than this.
        skip_box_thr: boxes that score below this are dropped first.
        conf_type: 'avg', 'max', 'box_and_model_avg' or 'absent_model_aware_avg'; or
            'matched_avg', which ensemble-boxes lacks: at most one box per model in a cluster.
        allows_overflow: let an 'avg' score exceed 1.

    Returns:
        Boxes, scores and labels as float64 arrays, by descending score.
    """
    models = len(boxes_list)
    if not models == len(scores_list) == len(labels_list):
        raise InputError('boxes_list, scores_list and labels_list need one entry for each model')
    cfg = dict(
        type='wbf',
        iou_threshold=values.fraction('iou_thr', iou_thr),
        conf_type=conf_type,
        allows_overflow=allows_overflow,
    )
    method = cached(_nms_stages, cfg, None, False).method
    min_score = values.number('skip_box_thr', skip_box_thr)
    model_weights = values.weights('weights', _tensor_to_numpy(weights), models)
    candidates = _pooled(boxes_list, scores_list, labels_list, min_score)
    if len(candidates.scores) == 0:
        return np.zeros((0, 4)), np.zeros(0), np.zeros(0)
    assert method is not None
    rows, boxes, scores = fuse_boxes(candidates, candidates.labels, method, model_weights)
    order = np.argsort(-scores, kind='stable')
    return boxes[order], scores[order], candidates.labels[rows[order]].astype(np.float64)


def _nms_stages(cfg: object, classes: int | None, class_agnostic: bool) -> Stages:
    if isinstance(cfg, Mapping):
        cfg = {'class_agnostic': class_agnostic, **cfg}
    if classes is not None and classes > 1_000_000:
        raise InputError('a per-class iou_threshold needs idxs below 1,000,000')
    method = parse_nms('nms_cfg', cfg, Classes(classes, open_ended=True))
    return Stages(suppression=None if method is None else Suppression(method), num_classes=classes)


def _pooled(
    boxes_list: Sequence[Tensor | ArrayLike],
    scores_list: Sequence[Tensor | ArrayLike],
    labels_list: Sequence[Tensor | ArrayLike],
    min_score: float,
) -> Instances:
    """The usable boxes of all models, in float64."""
    parts = []
    for model, (boxes, scores, labels) in enumerate(zip(boxes_list, scores_list, labels_list)):
        part = Instances(_array(boxes, np.float64), _array(scores, np.float64), _labels(labels))
        if not (part.boxes.size or part.scores.size or part.labels.size):
            part = _NOTHING
        shapes = part.boxes.shape, part.scores.shape, part.labels.shape
        if shapes != ((part.scores.size, 4), (part.scores.size,), (part.scores.size,)):
            raise InputError(
                f'the boxes, scores and labels of model {model} must have the shapes (n, 4), (n,) '
                f'and (n,), but have {shapes}'
            )
        parts.append(part)
    pooled = pool(parts or [_NOTHING])
    boxes, scores = pooled.boxes, pooled.scores
    check_count(len(scores))
    finite = np.isfinite(boxes).all(1) & np.isfinite(scores)
    if not finite.all():
        log_non_finite_once()
        boxes[~finite] = 0
    all_small = np.abs(boxes).max(initial=0) <= NORMALISED_UP_TO  # the usual case needs no count
    if all_small or are_normalised({f'model {i}': part.boxes for i, part in enumerate(parts)}):
        boxes = boxes.clip(0, 1)
    x1, y1, x2, y2 = boxes.T
    boxes = np.stack(
        (np.minimum(x1, x2), np.minimum(y1, y2), np.maximum(x1, x2), np.maximum(y1, y2)), 1
    )
    usable = (x1 != x2) & (y1 != y2) & (scores >= min_score)
    return pooled.replace(boxes=boxes)[np.flatnonzero(usable)]


def _is_tensor(value: object) -> bool:
    return hasattr(value, 'detach')


def _tensor_to_numpy(value: Tensor | ArrayLike) -> ArrayLike:
    """A tensor as an array, and anything else as it is."""
    if not _is_tensor(value):
        return value
    value = (value.detach() if value.requires_grad else value).cpu()
    # NumPy has no bfloat16.
    return (value.float() if value.element_size() == 2 else value).numpy()


def _array(value: Tensor | ArrayLike, dtype: DTypeLike) -> np.ndarray:
    return as_array(_tensor_to_numpy(value), dtype)


def _labels(value: Tensor | ArrayLike) -> np.ndarray:
    labels = np.asarray(_tensor_to_numpy(value))
    if labels.dtype.kind == 'f' and not (np.isfinite(labels) & (labels == np.rint(labels))).all():
        raise InputError('labels must be whole numbers')
    return as_array(labels, np.int64)
