"""Priors on a regular grid."""

from __future__ import annotations

import numpy as np

from .jit import kernel


@kernel
def grid_priors(places: np.ndarray, origins: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """The prior at each (level, prior index): one of the first cell's, shifted to its own cell.

    Each row of ``levels`` holds the level's first row in ``origins``, its number of rows there,
    the map's width, and the x and y strides.
    """
    priors = np.empty((len(places), origins.shape[1]), np.float32)
    for i in range(len(places)):
        level, prior = places[i, 0], places[i, 1]
        anchors, width = np.int64(levels[level, 1]), np.int64(levels[level, 2])
        origin, cell = np.int64(levels[level, 0]) + prior % anchors, prior // anchors
        x = np.float32(cell % width) * levels[level, 3]
        y = np.float32(cell // width) * levels[level, 4]
        for column in range(0, origins.shape[1], 2):
            priors[i, column] = origins[origin, column] + x
            priors[i, column + 1] = origins[origin, column + 1] + y
    return priors


@kernel
def expected_bins(logits: np.ndarray) -> np.ndarray:
    """For each row, the mean bin index under the softmax of its logits."""
    means = np.empty(len(logits), np.float32)
    for row in range(len(logits)):
        top = logits[row, 0]
        for index in range(logits.shape[1]):
            top = max(top, logits[row, index])
        total = weighted = np.float32(0)
        for index in range(logits.shape[1]):
            weight = np.exp(logits[row, index] - top)
            total, weighted = total + weight, weighted + weight * np.float32(index)
        means[row] = weighted / total
    return means
