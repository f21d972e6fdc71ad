"""Asking a head for its candidates, and for the objects that its selection loses."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ... import runtime
from ...core import pipeline
from ...core.config import values
from ...core.config.traits import UNLIMITED
from ...core.instances import Instances
from ...errors import InputError
from ...heads.capture import (
    Capture,
    CapturedImage,
    capture_candidates,
    find_heads,
    refines_detections,
)
from ...heads.head_options import HeadOptions
from ...runtime.common import OBJECT, Truth
from .. import refinement
from ..score.coco_rules import MATCH_IOU
from ..score.kernels import covered
from ..score.trials import changed
from .shards import BELOW_THRESHOLD, BEYOND_TOP_K, SELECTED, UNSEEN

# An untrained prior lies near any object, so "without a threshold" would find them all, at the
# cost of decoding every logit. The looser selections are bounded instead.
_LOWER_BY = 50
_WIDER_BY = 10
_LEAST_TOP_K = 10_000


class Probe:
    """Keeps what a detector's head said of the latest batch, so that it can select again."""

    def __init__(self, detector: Any) -> None:
        self._heads, self._capture = find_heads(detector), Capture()
        self._stages = refinement.EVERY_CANDIDATE if refines_detections(detector) else None

    def captured(self, batches: Iterator[Any]) -> Iterator[Any]:
        """The detector's results, with a capture open while it makes each batch."""
        while True:
            with capture_candidates(self._heads, Capture(self._stages)) as self._capture:
                results = next(batches, None)
            if results is None:
                return
            yield results

    def candidates(self, results: Sequence[runtime.Prediction]) -> list[Instances]:
        """Those of the latest batch, if the detector's results follow from them."""
        images, name = self._capture.images, type(self._heads[0]).__name__
        if len(images) != len(results):
            raise InputError(
                f'{name} ran the plugin {len(images)} times for {len(results)} images. tune needs '
                'once for each: no test-time augmentation, and no post-processing that bypasses it'
            )
        if any(image.candidates.boxes.shape[1] != 4 for image in images):
            raise InputError(f'tune scores upright boxes only, and {name} predicts others')
        batch = []
        for image, result in zip(images, results):
            found, own = _in_original_pixels(image), image.options.stages
            if self._stages is None:
                _require_replayed(image, result, name)
            else:
                passed = pipeline.run(found, dataclasses.replace(self._stages, fusion=own.fusion))
                found = refinement.with_refined(found, passed, result)
            batch.append(found)
        return batch

    def fates(self, batch: Sequence[Instances], truths: Sequence[Truth]) -> list[np.ndarray]:
        """How far the best box for each annotation of the latest batch got."""
        fates = [np.full(len(truth.labels), UNSEEN) for truth in truths]

        def mark(candidates: Sequence[Instances], stage: int) -> bool:
            for own, found, truth in zip(fates, candidates, truths):
                near = covered(found.boxes, found.labels, truth.boxes, truth.labels, MATCH_IOU)
                own[(own == UNSEEN) & (near | (truth.kinds != OBJECT))] = stage
            return any(UNSEEN in own for own in fates)

        head, selection = self._capture.head, self._capture.images[0].options.selection
        limited = selection.nms_pre != UNLIMITED
        looser: dict[str, Any] = dict(
            nms_pre=max(_LEAST_TOP_K, _WIDER_BY * selection.nms_pre * limited)
        )
        missing = mark(batch, SELECTED)
        if missing and limited:
            missing = mark(self._select_again(head, looser), BEYOND_TOP_K)
        if missing and selection.score_thr > 0:
            looser['score_thr'] = selection.score_thr / _LOWER_BY
            if selection.factor_thr:
                key = str(HeadOptions(head).traits().factor_thr_key)
                looser[key] = selection.factor_thr / _LOWER_BY
            mark(self._select_again(head, looser), BELOW_THRESHOLD)
        return fates

    def _select_again(self, head: Any, looser: dict[str, Any]) -> list[Instances]:
        """Through ``test_cfg``, because a user's override may not take a ``cfg``."""
        own = head.test_cfg
        usual = dict(own)
        # The detections are thrown away, so make as few as can be, in the cheapest way.
        cheap = changed(
            values.section('test_cfg', own),
            dict(type='nms', iou_threshold=1.0),
            consensus=None,
            voting='none',
            voting_iou=None,
        )
        own.clear()  # in place, since an RoI head's calls bring this very dict
        own.update({**cheap, **looser, 'max_per_img': 1})
        try:
            with torch.no_grad(), capture_candidates([head], Capture()) as again:
                for replay in self._capture.replays:
                    replay()
        finally:
            own.clear()
            own.update(usual)
        return list(map(_in_original_pixels, again.images))


def _require_replayed(image: CapturedImage, result: runtime.Prediction, head: str) -> None:
    replayed = pipeline.run(image.candidates, image.options.stages).in_original_image()
    ours, theirs = _table(replayed.boxes, replayed.scores, replayed.labels), _table(*result)
    slack = 0 if image.candidates.geometry.is_original else 1e-5
    if ours.shape != theirs.shape or not np.allclose(ours, theirs, slack, slack):
        raise InputError(
            f'the detector changes the detections of {head} after the plugin has made them, so '
            "the tuner's scores would not be those of a real run. Write its results to a file, "
            'and run tune --results on that'
        )


def _in_original_pixels(image: CapturedImage) -> Instances:
    """A detector with masks rescales its boxes last. That changes no overlap, but every size."""
    found, stages = image.candidates, image.options.stages
    depends_on_size = stages.box_filter.min_size > 0
    depends_on_size |= stages.method is not None and bool(stages.method.params.get('offset'))
    if depends_on_size and not found.geometry.is_original:
        raise InputError(
            'this detector applies min_bbox_size and nms.offset before it rescales its boxes, '
            'which tune cannot follow: leave them at 0'
        )
    return found.in_original_image()


def _table(boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Detections in an order that does not depend on the one they came in."""
    rows = np.column_stack((boxes, scores, labels))
    return rows[np.lexsort(rows.T)]
