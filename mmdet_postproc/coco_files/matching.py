"""A quick count of how many of a result file's best boxes lie on the boxes of another file."""

from __future__ import annotations

from collections import Counter
from typing import Iterator, NamedTuple

import numpy as np

from .results import Results

_MAX_IMAGES = 200
_MATCH_IOU = 0.5
#: A file matches if this fraction of its boxes does, plus that multiple of what would by chance.
_MIN_FRACTION, _TIMES_CHANCE = 0.05, 1.5
#: Where most boxes lie on objects of some category the images are the right ones, also if they all
#: look alike and chance would match as many. This fraction is then enough.
_MIN_FRACTION_IF_LOCATED = 0.15


class Count(NamedTuple):
    boxes: int
    matched: int
    #: How many match if the category makes no difference.
    located: int
    #: How many match when each image's boxes are laid over other images.
    by_chance: float

    @property
    def is_match(self) -> bool:
        needed = _MIN_FRACTION * self.boxes + _TIMES_CHANCE * self.by_chance
        if 2 * self.located >= self.boxes:
            needed = min(needed, _MIN_FRACTION_IF_LOCATED * self.boxes)
        return self.matched > 0 and self.matched >= needed


class Reference(NamedTuple):
    """The boxes to match against: annotations, or the detections of another file."""

    boxes: Results
    #: An image's boxes that count: this many of the file's best, and that many of these.
    top: int
    own_top: int | None = None
    #: The labels are federated, so only the categories of an image's own boxes count there.
    is_federated: bool = False

    def match(self, results: Results) -> Count:
        """Detections of a category that has no box here are left out."""
        results = results.take(np.isin(results.categories, _present(self.boxes.categories)))
        pairs = list(self._by_image(results))

        def matched(shift: int) -> int:
            return sum(_matched(pairs[i][0], pairs[i - shift][1]) for i in range(len(pairs)))

        # Far apart, since neighbouring frames of a video do match.
        shifts = {len(pairs) * quarter // 4 for quarter in (1, 2, 3)} - {0}
        by_chance = sum(map(matched, shifts)) / max(len(shifts), 1)
        located = sum(int(_is_near(*pair).any(1).sum()) for pair in pairs)
        return Count(sum(len(ours.scores) for ours, _ in pairs), matched(0), located, by_chance)

    def category_pairs(self, results: Results) -> Counter[tuple[int, int]]:
        """How often a box of each category here has its best detection in each category."""
        pairs: Counter[tuple[int, int]] = Counter()
        for ours, theirs in self._replace(is_federated=False)._by_image(results):
            is_near = _is_near(ours, theirs)
            found = is_near.any(0)
            best = ours.categories[is_near.argmax(0)[found]]
            pairs.update(zip(theirs.categories[found].tolist(), best.tolist()))
        return pairs

    def _by_image(self, results: Results) -> Iterator[tuple[Results, Results]]:
        shared = np.intersect1d(_present(results.images), _present(self.boxes.images))
        images = shared[:: max(-(-len(shared) // _MAX_IMAGES), 1)]
        for ours, theirs in zip(_best_first(results, images), _best_first(self.boxes, images)):
            if self.is_federated:
                ours = ours.take(np.isin(ours.categories, theirs.categories))
            count = min(self.top, len(theirs.scores))
            yield ours.take(slice(count)), theirs.take(slice(self.own_top))


def overlaps(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """The IoU of each of our boxes with each of theirs, which are x, y, width, height."""
    a, b = ours[:, None], theirs[None]
    with np.errstate(all='ignore'):
        ends = np.minimum(a[..., :2] + a[..., 2:], b[..., :2] + b[..., 2:])
        shared = (ends - np.maximum(a[..., :2], b[..., :2])).clip(0).prod(2)
        return np.nan_to_num(shared / (a[..., 2:].prod(2) + b[..., 2:].prod(2) - shared))


def _is_near(ours: Results, theirs: Results) -> np.ndarray:
    return overlaps(ours.boxes, theirs.boxes) >= _MATCH_IOU


def _matched(ours: Results, theirs: Results) -> int:
    is_same = ours.categories[:, None] == theirs.categories
    return int((_is_near(ours, theirs) & is_same).any(1).sum())


def _present(numbers: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.bincount(numbers))


def _best_first(results: Results, images: np.ndarray) -> list[Results]:
    """The detections of each of these images, whose numbers rise."""
    own = results.take(np.isin(results.images, images))
    own = own.take(np.lexsort((-own.scores, own.images)))
    starts, stops = (own.images.searchsorted(images, side) for side in ('left', 'right'))
    return [own.take(slice(start, stop)) for start, stop in zip(starts, stops)]
