"""The candidates that selection takes from the maps of one image."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from ..instances import refuse_count


class Selected(NamedTuple):
    """Candidates as (prior, class) pairs, on the host and not yet decoded."""

    #: (n, 3) int64: ``levels``, ``prior_inds`` and ``labels``, which the kernels read together.
    places: np.ndarray
    scores: np.ndarray  # (n,) float32, before fusion
    factors: np.ndarray | None  # (n,) float32
    preds: np.ndarray  # (n, k) float32: each prior's channels of the box maps

    @classmethod
    def from_scan(
        cls, places: np.ndarray, values: np.ndarray, preds: np.ndarray, logits: bool, factor: bool
    ) -> Selected:
        """Build from the arrays of a scan.

        Args:
            places: (n, 3) int64 level, prior and label.
            values: (2, n rounded up to ``BLOCK``) float32 class values and factors.
            preds: (n, k) float32 box predictions.
            logits: Whether ``values`` needs a sigmoid, which is applied in place.
            factor: Whether the head has a score factor.
        """
        if logits:
            torch.from_numpy(values).sigmoid_()
        count = len(places)
        return cls(places, values[0, :count], values[1, :count] if factor else None, preds)

    @property
    def levels(self) -> np.ndarray:
        return self.places[:, 0]

    @property
    def prior_inds(self) -> np.ndarray:
        """(n,) the index of each prior within its level."""
        return self.places[:, 1]

    @property
    def labels(self) -> np.ndarray:
        return self.places[:, 2].copy()

    def take(self, rows: np.ndarray) -> Selected:
        """The candidates at these (m,) int64 indices."""
        places, scores, factors, preds = self
        factors = None if factors is None else factors.take(rows)
        return Selected(places.take(rows, 0), scores.take(rows), factors, preds.take(rows, 0))


def refuse_too_many() -> None:
    """Raise the error for more than ``MAX_CANDIDATES`` candidates in one image."""
    refuse_count('candidates in one image', 'raise score_thr or set nms_pre')
