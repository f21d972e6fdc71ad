"""Asking a head for its candidates, and for the objects that its selection loses."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ... import runtime
from ...core import pipeline
from ...core.candidates import Candidates
from ...core.options import values
from ...core.options.settings import UNLIMITED
from ...errors import InputError
from ...heads.asking import Answer, Request, asking, changes_afterwards, find_heads
from ...heads.processor import PostProcessor
from ...runtime.common import OBJECT, Truth
from .. import afterwards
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
        self._heads, self._request = find_heads(detector), Request()
        self._stages = afterwards.EVERY_CANDIDATE if changes_afterwards(detector) else None

    def asked(self, batches: Iterator[Any]) -> Iterator[Any]:
        """The detector's results, with a request open while it makes each batch."""
        while True:
            with asking(self._heads, Request(self._stages)) as self._request:
                results = next(batches, None)
            if results is None:
                return
            yield results

    def candidates(self, results: Sequence[runtime.Prediction]) -> list[Candidates]:
        """Those of the latest batch, if the detector's results follow from them."""
        answers, name = self._request.answers, type(self._heads[0]).__name__
        if len(answers) != len(results):
            raise InputError(
                f'{name} ran the plugin {len(answers)} times for {len(results)} images. tune needs '
                'once for each: no test-time augmentation, and no post-processing that bypasses it'
            )
        if any(answer.candidates.boxes.shape[1] != 4 for answer in answers):
            raise InputError(f'tune scores upright boxes only, and {name} predicts others')
        batch = []
        for answer, result in zip(answers, results):
            found, own = _in_original_pixels(answer), answer.options.stages
            if self._stages is None:
                _require_replayed(answer, result, name)
            else:
                passed = pipeline.run(found, dataclasses.replace(self._stages, fusion=own.fusion))
                found = afterwards.with_outcome(found, passed, result)
            batch.append(found)
        return batch

    def fates(self, batch: Sequence[Candidates], truths: Sequence[Truth]) -> list[np.ndarray]:
        """How far the best box for each annotation of the latest batch got."""
        fates = [np.full(len(truth.labels), UNSEEN) for truth in truths]

        def mark(candidates: Sequence[Candidates], stage: int) -> bool:
            for own, found, truth in zip(fates, candidates, truths):
                near = covered(found.boxes, found.labels, truth.boxes, truth.labels, MATCH_IOU)
                own[(own == UNSEEN) & (near | (truth.kinds != OBJECT))] = stage
            return any(UNSEEN in own for own in fates)

        head, selection = self._request.answered_by, self._request.answers[0].options.selection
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
                key = str(PostProcessor(head).traits().factor_thr_key)
                looser[key] = selection.factor_thr / _LOWER_BY
            mark(self._select_again(head, looser), BELOW_THRESHOLD)
        return fates

    def _select_again(self, head: Any, looser: dict[str, Any]) -> list[Candidates]:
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
            with torch.no_grad(), asking([head], Request()) as again:
                for replay in self._request.replays:
                    replay()
        finally:
            own.clear()
            own.update(usual)
        return list(map(_in_original_pixels, again.answers))


def _require_replayed(answer: Answer, result: runtime.Prediction, head: str) -> None:
    replayed = pipeline.run(answer.candidates, answer.options.stages)
    ours = _table(replayed.boxes / _scale(answer), replayed.scores, replayed.labels)
    theirs, slack = _table(*result), 0 if answer.unscaled is None else 1e-5
    if ours.shape != theirs.shape or not np.allclose(ours, theirs, slack, slack):
        raise InputError(
            f'the detector changes the detections of {head} after the plugin has made them, so '
            "the tuner's scores would not be those of a real run. Write its results to a file, "
            'and run tune --results on that'
        )


def _scale(answer: Answer) -> np.ndarray:
    """From the original image's pixels to those in which the head worked."""
    scale = np.ones(2) if answer.unscaled is None else answer.unscaled['scale_factor']
    return np.resize(np.asarray(scale, np.float32), 4)


def _in_original_pixels(answer: Answer) -> Candidates:
    """A detector with masks rescales its boxes last. That changes no overlap, but every size."""
    found, stages = answer.candidates, answer.options.stages
    if answer.unscaled is None:
        return found
    if stages.min_bbox_size or (stages.suppression and stages.suppression.params.get('offset')):
        raise InputError(
            'this detector applies min_bbox_size and nms.offset before it rescales its boxes, '
            'which tune cannot follow: leave them at 0'
        )
    size = None if found.image_size is None else found.image_size / _scale(answer)[:2]
    return found._replace(boxes=found.boxes / _scale(answer), image_size=size)


def _table(boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Detections in an order that does not depend on the one they came in."""
    rows = np.column_stack((boxes, scores, labels))
    return rows[np.lexsort(rows.T)]
