"""A quick count of how many of a result file's top boxes match the boxes of another file."""

from __future__ import annotations

from collections import Counter
from typing import Iterator, NamedTuple

import numpy as np

from ..core.instances import as_array
from ..core.kernels.jit import kernel
from ..core.kernels.overlap import IOU, box_at, overlap
from .results import Results

_MAX_IMAGES = 200
_MATCH_IOU = 0.5
#: A file matches if this fraction of its boxes does, plus this multiple of the chance level.
_MIN_FRACTION, _CHANCE_FACTOR = 0.05, 1.5
#: If most boxes lie on an object of any category, the images are the right ones, even if they look
#: so alike that the chance level is as high. This fraction is then enough.
_MIN_FRACTION_IF_LOCATED = 0.15


class MatchCount(NamedTuple):
    boxes: int
    matched: int
    #: How many match if the category is ignored.
    located: int
    #: How many match when each image's boxes are compared with those of other images.
    by_chance: float

    @property
    def is_match(self) -> bool:
        needed = _MIN_FRACTION * self.boxes + _CHANCE_FACTOR * self.by_chance
        if 2 * self.located >= self.boxes:
            needed = min(needed, _MIN_FRACTION_IF_LOCATED * self.boxes)
        return self.matched > 0 and self.matched >= needed


class Reference(NamedTuple):
    """The boxes to match against: annotations, or the detections of another file."""

    boxes: Results
    #: How many top boxes of each image are used: of the file, and of the reference (None for all).
    top: int
    reference_top: int | None = None
    #: With federated labels, only the categories that are annotated in an image count there.
    is_federated: bool = False

    def match(self, results: Results) -> MatchCount:
        """Count the matches, ignoring detections of categories that the reference lacks."""
        results = results.take(np.isin(results.categories, _unique(self.boxes.categories)))
        pairs = list(self._by_image(results))

        def matched(shift: int) -> int:
            return sum(_matched(pairs[i][0], pairs[i - shift][1]) for i in range(len(pairs)))

        # Large shifts, since neighbouring frames of a video do match.
        shifts = {len(pairs) * quarter // 4 for quarter in (1, 2, 3)} - {0}
        by_chance = sum(map(matched, shifts)) / max(len(shifts), 1)
        located = sum(int(_is_overlapping(*pair).any(1).sum()) for pair in pairs)
        return MatchCount(
            sum(len(detections.scores) for detections, _ in pairs), matched(0), located, by_chance
        )

    def category_pairs(self, results: Results) -> Counter[tuple[int, int]]:
        """Confusion counts, by (reference category, category of its best-scored detection)."""
        pairs: Counter[tuple[int, int]] = Counter()
        for detections, targets in self._replace(is_federated=False)._by_image(results):
            is_overlapping = _is_overlapping(detections, targets)
            is_detected = is_overlapping.any(0)
            best = detections.categories[is_overlapping.argmax(0)[is_detected]]
            pairs.update(zip(targets.categories[is_detected].tolist(), best.tolist()))
        return pairs

    def _by_image(self, results: Results) -> Iterator[tuple[Results, Results]]:
        shared = np.intersect1d(_unique(results.images), _unique(self.boxes.images))
        images = shared[:: max(-(-len(shared) // _MAX_IMAGES), 1)]
        for detections, targets in zip(
            _best_first(results, images), _best_first(self.boxes, images)
        ):
            if self.is_federated:
                detections = detections.take(np.isin(detections.categories, targets.categories))
            count = min(self.top, len(targets.scores))
            yield detections.take(slice(count)), targets.take(slice(self.reference_top))


def overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The (N, M) IoU matrix of (N, 4) and (M, 4) boxes given as x, y, width, height."""
    return _iou_matrix(as_array(first, np.float64), as_array(second, np.float64))


@kernel
def _iou_matrix(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    ious = np.empty((len(first), len(second)))
    for i in range(len(first)):
        x, y, width, height = box_at(first, i)
        box = (x, y, x + width, y + height)
        for j in range(len(second)):
            x, y, width, height = box_at(second, j)
            ious[i, j] = overlap(box, (x, y, x + width, y + height), IOU, 0.0)
    return ious


def _is_overlapping(detections: Results, targets: Results) -> np.ndarray:
    return overlaps(detections.boxes, targets.boxes) >= _MATCH_IOU


def _matched(detections: Results, targets: Results) -> int:
    is_same = detections.categories[:, None] == targets.categories
    return int((_is_overlapping(detections, targets) & is_same).any(1).sum())


def _unique(numbers: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.bincount(numbers))


def _best_first(results: Results, images: np.ndarray) -> list[Results]:
    """The detections of each of the (ascending) ``images``, by descending score."""
    selected = results.take(np.isin(results.images, images))
    selected = selected.take(np.lexsort((-selected.scores, selected.images)))
    starts, stops = (selected.images.searchsorted(images, side) for side in ('left', 'right'))
    return [selected.take(slice(start, stop)) for start, stop in zip(starts, stops)]
