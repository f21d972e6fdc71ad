"""Fusions and suppression methods that users add."""

from __future__ import annotations

import functools
from typing import Any, Callable, Collection, TypeVar

import numpy as np

from ..errors import InputError, OptionError

F = TypeVar('F', bound=Callable[..., Any])

#: The exponents (a, b) of cls^a * factor^b.
BUILT_IN_FUSIONS = {
    'product': (1.0, 1.0),
    'sqrt': (0.5, 0.5),
    'power': (1.0, 1.0),
    'none': (1.0, 0.0),
}
MMCV_SUPPRESSIONS = ('nms_rotated', 'nms_quadri')
BUILT_IN_SUPPRESSIONS = ('nms', 'soft_nms', 'matrix_nms', 'wbf', *MMCV_SUPPRESSIONS)

FUSIONS: dict[str, Callable[..., Any]] = {}
#: Each takes (boxes, scores, groups, device, **own keys) and returns (indices, scores).
SUPPRESSIONS: dict[str, Callable[..., Any]] = {}
#: Called after each registration, so that nothing parsed before it is used again.
on_change: list[Callable[[], None]] = []


def register_fusion(name: str, force: bool = False) -> Callable[[F], F]:
    """Make ``function(scores, factors) -> scores`` selectable as ``postproc.fusion=name``.

    It works element by element on float32 NumPy arrays. ``force`` replaces an earlier one.
    """

    def register(function: F) -> F:
        _add(FUSIONS, BUILT_IN_FUSIONS, name, function, force)
        return function

    return register


def register_suppression(name: str, force: bool = False) -> Callable[[F], F]:
    """Make ``function(boxes, scores, **keys) -> (indices, scores)`` selectable as ``nms.type``.

    It is called once for each class, or group of classes, with float32 NumPy arrays in order of
    falling score, and returns the boxes to keep and their new scores.
    """

    def register(function: F) -> F:
        _add(SUPPRESSIONS, BUILT_IN_SUPPRESSIONS, name, _for_each_group(name, function), force)
        return function

    return register


def from_operator(operator: Callable[..., Any]) -> Callable[..., Any]:
    """Adapt a function in the style of mmcv's: tensors in, ``(dets, keep)`` out."""
    import torch

    @functools.wraps(operator)
    def on_arrays(boxes: np.ndarray, scores: np.ndarray, **keys: Any) -> tuple[Any, Any]:
        dets, keep = operator(torch.from_numpy(boxes), torch.from_numpy(scores), **keys)
        return keep, dets[:, -1]

    return _for_each_group(repr(operator), on_arrays)


def _add(
    table: dict[str, Any], built_in: Collection[str], name: str, function: Any, force: bool
) -> None:
    if name in built_in:
        raise OptionError(f'{name!r} is built in: choose another name')
    if name in table and not force:
        raise OptionError(f'{name!r} is already registered: pass force=True to replace it')
    table[name] = function
    for forget in on_change:
        forget()


def _for_each_group(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def suppress(
        boxes: np.ndarray, scores: np.ndarray, groups: np.ndarray, device: Any, /, **keys: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        order = np.lexsort((-scores, groups))
        kept, kept_scores = [], []
        for members in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
            indices, new_scores = function(boxes[members], scores[members], **keys)
            indices, new_scores = np.asarray(indices), np.asarray(new_scores, np.float32)
            if not _is_choice(indices, new_scores, len(members)):
                raise InputError(
                    f'suppression {name!r} must return distinct indices into its {len(members)} '
                    'boxes, and one finite score for each'
                )
            kept.append(members[indices.astype(np.int64)])
            kept_scores.append(new_scores)
        return np.concatenate(kept), np.concatenate(kept_scores)

    return suppress


def _is_choice(indices: np.ndarray, scores: np.ndarray, count: int) -> bool:
    if indices.ndim != 1 or indices.shape != scores.shape or not np.isfinite(scores).all():
        return False
    if indices.size == 0:
        return True
    in_range = indices.dtype.kind in 'iu' and indices.min() >= 0 and indices.max() < count
    return bool(in_range) and len(np.unique(indices)) == len(indices)
