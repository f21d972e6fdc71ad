"""The registries of user-defined score fusions and suppression methods."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Callable, Collection, Tuple, TypeVar

import numpy as np

from ..errors import InputError, OptionError

if TYPE_CHECKING:
    from torch import Tensor

F = TypeVar('F', bound=Callable[..., Any])
#: Takes (boxes, scores, groups, device, **params) and returns (indices, scores).
SuppressionFunction = Callable[..., Tuple[np.ndarray, np.ndarray]]

#: The exponents (a, b) of cls^a * factor^b.
BUILT_IN_FUSIONS = {
    'product': (1.0, 1.0),
    'sqrt': (0.5, 0.5),
    'power': (1.0, 1.0),
    'none': (1.0, 0.0),
}
MMCV_SUPPRESSIONS = ('nms_rotated', 'nms_quadri')
BUILT_IN_SUPPRESSIONS = ('nms', 'soft_nms', 'matrix_nms', 'wbf', *MMCV_SUPPRESSIONS)

FUSIONS: dict[str, Callable[..., np.ndarray]] = {}
SUPPRESSIONS: dict[str, SuppressionFunction] = {}
#: Called after each registration, to invalidate configs that were parsed before it.
on_change: list[Callable[[], None]] = []


def register_fusion(name: str, force: bool = False) -> Callable[[F], F]:
    """Register a score fusion, to be selected as ``postproc.fusion=name``.

    The decorated ``function(scores, factors) -> scores`` works element-wise on (n,) float32 NumPy
    arrays.

    Args:
        name: The name to use in configs.
        force: Replace an earlier registration of this name.

    Returns:
        A decorator that returns the function unchanged.

    Raises:
        OptionError: If the name is built in, or is already registered and ``force`` is false.
    """

    def register(function: F) -> F:
        _add(FUSIONS, BUILT_IN_FUSIONS, name, function, force)
        return function

    return register


def register_suppression(name: str, force: bool = False) -> Callable[[F], F]:
    """Register a suppression method, to be selected as ``nms.type=name``.

    The decorated ``function(boxes, scores, **params) -> (indices, scores)`` is called once for each
    class or group of classes. It gets (n, 4) boxes and (n,) scores as float32 NumPy arrays, by
    descending score, and the other keys of the ``nms`` dict. It returns the (m,) distinct indices
    of the boxes to keep and their (m,) new scores.

    Args:
        name: The name to use in configs.
        force: Replace an earlier registration of this name.

    Returns:
        A decorator that returns the function unchanged.

    Raises:
        OptionError: If the name is built in, or is already registered and ``force`` is false.
    """

    def register(function: F) -> F:
        _add(SUPPRESSIONS, BUILT_IN_SUPPRESSIONS, name, _for_each_group(name, function), force)
        return function

    return register


def from_operator(operator: Callable[..., tuple[Tensor, Tensor]]) -> SuppressionFunction:
    """Adapt a function in the style of mmcv's: tensors in, ``(dets, keep)`` out."""
    import torch

    @functools.wraps(operator)
    def on_arrays(boxes: np.ndarray, scores: np.ndarray, **params: object) -> tuple[Tensor, Tensor]:
        dets, keep = operator(torch.from_numpy(boxes), torch.from_numpy(scores), **params)
        return keep, dets[:, -1]

    return _for_each_group(repr(operator), on_arrays)


def _add(
    table: dict[str, Callable[..., Any]],
    built_in: Collection[str],
    name: str,
    function: Callable[..., object],
    force: bool,
) -> None:
    if name in built_in:
        raise OptionError(f'{name!r} is built in: choose another name')
    if name in table and not force:
        raise OptionError(f'{name!r} is already registered: pass force=True to replace it')
    table[name] = function
    for callback in on_change:
        callback()


def _for_each_group(name: str, function: Callable[..., Any]) -> SuppressionFunction:
    @functools.wraps(function)
    def suppress(
        boxes: np.ndarray,
        scores: np.ndarray,
        groups: np.ndarray,
        device: object,
        /,
        **params: object,
    ) -> tuple[np.ndarray, np.ndarray]:
        order = np.lexsort((-scores, groups))
        kept, kept_scores = [], []
        for members in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
            indices, new_scores = function(boxes[members], scores[members], **params)
            indices, new_scores = np.asarray(indices), np.asarray(new_scores, np.float32)
            if not _is_valid_result(indices, new_scores, len(members)):
                raise InputError(
                    f'suppression {name!r} must return distinct indices into its {len(members)} '
                    'boxes, and one finite score for each'
                )
            kept.append(members[indices.astype(np.int64)])
            kept_scores.append(new_scores)
        return np.concatenate(kept), np.concatenate(kept_scores)

    return suppress


def _is_valid_result(indices: np.ndarray, scores: np.ndarray, count: int) -> bool:
    if indices.ndim != 1 or indices.shape != scores.shape or not np.isfinite(scores).all():
        return False
    if indices.size == 0:
        return True
    in_range = indices.dtype.kind in 'iu' and indices.min() >= 0 and indices.max() < count
    return bool(in_range) and len(np.unique(indices)) == len(indices)
