"""Capturing a head's candidates, and finding the objects that candidate selection drops."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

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
from ...runtime.common import CROWD, OBJECT, Truth
from .. import refinement
from ..score.coco_rules import MATCH_IOU
from ..score.kernels import covered
from ..score.trials import changed
from .shards import BELOW_THRESHOLD, BEYOND_TOP_K, SELECTED, UNSEEN

# Every object has some low-scoring prior near it, so selecting without any threshold would cover
# them all, at the cost of decoding every logit. The relaxed selections are bounded instead.
_THRESHOLD_DIVISOR = 50
_TOP_K_FACTOR = 10
_MIN_TOP_K = 10_000


class CandidateProbe:
    """Records a head's inputs for the latest batch, so that selection can be run again."""

    def __init__(self, detector: torch.nn.Module) -> None:
        self._heads, self._capture = find_heads(detector), Capture()
        self._stages = refinement.EVERY_CANDIDATE if refines_detections(detector) else None

    def captured(
        self, batches: Iterator[list[runtime.Prediction]]
    ) -> Iterator[list[runtime.Prediction]]:
        """Yield the detector's results, capturing the candidates of each batch."""
        while True:
            with capture_candidates(self._heads, Capture(self._stages)) as self._capture:
                results = next(batches, None)
            if results is None:
                return
            yield results

    def candidates(self, results: Sequence[runtime.Prediction]) -> list[Instances]:
        """The latest batch's candidates. Raises if they do not reproduce ``results``."""
        images, name = self._capture.images, type(self._heads[0]).__name__
        if len(images) != len(results):
            raise InputError(
                f'{name} ran the plugin {len(images)} times for {len(results)} images. tune needs '
                'one call per image: disable test-time augmentation and code that bypasses it'
            )
        if any(image.candidates.boxes.shape[1] != 4 for image in images):
            raise InputError(f'tune scores axis-aligned boxes only, and {name} predicts others')
        batch = []
        for image, result in zip(images, results):
            candidates, stages = _in_original_pixels(image), image.options.stages
            if self._stages is None:
                _require_replayed(image, result, name)
            else:
                kept = pipeline.run(
                    candidates, dataclasses.replace(self._stages, fusion=stages.fusion)
                )
                candidates = refinement.with_refined(candidates, kept, result)
            batch.append(candidates)
        return batch

    def fates(self, batch: Sequence[Instances], truths: Sequence[Truth]) -> list[np.ndarray]:
        """For each annotation of the latest batch, the selection step that its best box reached."""
        fates = [np.full(len(truth.labels), UNSEEN) for truth in truths]

        class_filter = self._capture.images[0].options.stages.class_filter
        if class_filter is not None:
            truths = [_as_reported(truth, class_filter.table) for truth in truths]

        def mark(candidates: Sequence[Instances], stage: int) -> bool:
            for image_fates, image, truth in zip(fates, candidates, truths):
                reached = covered(image.boxes, image.labels, truth.boxes, truth.labels, MATCH_IOU)
                reached |= truth.kinds != OBJECT
                image_fates[reached & (image_fates == UNSEEN)] = stage
            return any(UNSEEN in image_fates for image_fates in fates)

        head, selection = self._capture.head, self._capture.images[0].options.selection
        limited = selection.nms_pre != UNLIMITED
        top_k = _TOP_K_FACTOR * selection.nms_pre if limited else 0
        relaxed: dict[str, float] = dict(nms_pre=max(_MIN_TOP_K, top_k))
        missing = mark(batch, SELECTED)
        if missing and limited:
            missing = mark(self._select_again(head, relaxed), BEYOND_TOP_K)
        if missing and selection.score_thr > 0:
            relaxed['score_thr'] = selection.score_thr / _THRESHOLD_DIVISOR
            if selection.factor_thr:
                key = str(HeadOptions(head).traits().factor_thr_key)
                relaxed[key] = selection.factor_thr / _THRESHOLD_DIVISOR
            mark(self._select_again(head, relaxed), BELOW_THRESHOLD)
        return fates

    def _select_again(self, head: torch.nn.Module, relaxed: dict[str, float]) -> list[Instances]:
        """Repeat selection with a relaxed ``test_cfg``: an override may not accept ``cfg``."""
        test_cfg = head.test_cfg
        original = dict(test_cfg)
        # The detections are discarded, so use the cheapest settings.
        cheap = changed(
            values.section('test_cfg', test_cfg),
            dict(type='nms', iou_threshold=1.0),
            consensus=None,
            voting='none',
            voting_iou=None,
        )
        test_cfg.clear()  # in place, since an RoI head's recorded calls refer to this dict
        test_cfg.update({**cheap, **relaxed, 'max_per_img': 1})
        try:
            with torch.no_grad(), capture_candidates([head], Capture()) as capture:
                for replay in self._capture.replays:
                    replay()
        finally:
            test_cfg.clear()
            test_cfg.update(original)
        return list(map(_in_original_pixels, capture.images))


def _as_reported(truth: Truth, table: np.ndarray) -> Truth:
    """With merged labels. An object of a dropped class becomes a crowd: it needs no candidate."""
    labels = table[truth.labels]
    return truth._replace(labels=labels, kinds=np.where(labels < 0, CROWD, truth.kinds))


def _require_replayed(image: CapturedImage, result: runtime.Prediction, head: str) -> None:
    """Raise unless the pipeline on the captured candidates gives the detector's result."""
    replayed = pipeline.run(image.candidates, image.options.stages).in_original_image()
    expected = _sorted_rows(replayed.boxes, replayed.scores, replayed.labels)
    actual = _sorted_rows(*result)
    tolerance = 0 if image.candidates.geometry.is_original else 1e-5
    if expected.shape != actual.shape or not np.allclose(expected, actual, tolerance, tolerance):
        raise InputError(
            f'the detector changes the detections of {head} after the plugin has made them, so '
            "the tuner's scores would not be those of a real run. Write its results to a file, "
            'and run tune --results on that'
        )


def _in_original_pixels(image: CapturedImage) -> Instances:
    """Rescale the candidates. Detectors with masks rescale last, which changes only box sizes."""
    candidates, stages = image.candidates, image.options.stages
    depends_on_size = stages.box_filter.min_size > 0
    depends_on_size |= stages.method is not None and bool(stages.method.params.get('offset'))
    if depends_on_size and not candidates.geometry.is_original:
        raise InputError(
            'this detector applies min_bbox_size and nms.offset before it rescales its boxes, '
            'which tune cannot reproduce: set them to 0'
        )
    return candidates.in_original_image()


def _sorted_rows(boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The detections as rows in a canonical order."""
    rows = np.column_stack((boxes, scores, labels))
    return rows[np.lexsort(rows.T)]
