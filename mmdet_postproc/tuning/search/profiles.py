"""Detailed evaluation of one setting: COCO mAP, curves, and the stages that lose objects."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...core import pipeline
from ...core.config.traits import UNLIMITED
from ...core.instances import Instances
from ...core.stages.limits import Limits
from ...core.stages.max_candidates import strongest
from ...core.stages.order import Stages
from ...runtime.common import OBJECT
from .. import refinement
from ..collect.shards import SELECTED, Shard
from ..score.coco_rules import MATCH_IOU
from ..score.kernels import covered
from ..score.objectives import MeanAP
from ..score.trials import Outcome, Setting, Trials, changed
from .result import SettingProfile

CONFIDENCES = np.linspace(0, 1, 101)
#: The stage at which an object is lost, or 'found'. The first three match the store's codes.
LOSS_STAGES = (
    'no_box',
    'score_thr',
    'nms_pre',
    'min_bbox_size',
    'suppression',
    'conf_thr',
    'caps',
    'found',
)


def profile(trials: Trials, setting: Setting) -> SettingProfile:
    """Evaluate a setting in one pass over the store, as reading a large store is the main cost."""
    stages, unthresholded = trials.stages(setting), trials.stages(changed(setting, conf_thr=None))
    parts, loss_stages = [], []
    for shard in trials.shards(stages):
        detections = [refinement.run(candidates, stages) for candidates in shard.candidates]
        all_scores = [refinement.run(candidates, unthresholded) for candidates in shard.candidates]
        final = detections
        if trials.is_rescored:
            final = [refinement.run(candidates, stages, True) for candidates in shard.candidates]
        outcome, is_detected = trials.match(shard, detections)
        parts.append(
            (outcome, trials.match(shard, final, True)[0], trials.match(shard, all_scores)[0])
        )
        loss_stages.append(_loss_stages(trials, shard, stages, is_detected))
    trials.after_pass()
    plain, coco, without_threshold = map(Outcome.joined, zip(*parts))
    all_images = np.ones(trials.images)
    caps = stages.limits.max_per_class.tolist() or [UNLIMITED] * trials.classes
    losses = np.bincount(np.concatenate(loss_stages), minlength=len(LOSS_STAGES))
    return SettingProfile(
        mean_ap=MeanAP().scorer(trials, coco)(all_images)[0],
        ap50=MeanAP(ap50=True).scorer(trials, coco)(all_images)[0],
        counts=trials.counts(plain),
        conf_thr=np.broadcast_to(stages.limits.conf_thr, trials.classes),
        max_per_class=[None if cap == UNLIMITED else cap for cap in caps],
        curves=trials.counts_from(CONFIDENCES, without_threshold),
        losses=dict(zip(LOSS_STAGES, losses.tolist())),
    )


def _loss_stages(
    trials: Trials, shard: Shard, stages: Stages, is_detected: np.ndarray
) -> np.ndarray:
    """For each object, the index in ``LOSS_STAGES`` of the stage that drops its last match."""
    lost_at, has_candidate, relevant = [], [], []
    for image in shard.images():
        candidates = image.candidates
        if stages.max_candidates is not None:
            candidates = strongest(candidates, stages.max_candidates.count)
        relevant.append(_of_classes(candidates, image.truth.labels, stages))
        usable = pipeline.run(relevant[-1], replace(stages, consensus=None), with_nms=False)
        targets = image.truth.boxes, image.truth.labels, MATCH_IOU
        has_candidate.append(covered(usable.boxes, usable.labels, *targets))
        is_cut = (image.fates == SELECTED) & ~covered(candidates.boxes, candidates.labels, *targets)
        lost_at.append(np.where(is_cut, LOSS_STAGES.index('nms_pre'), image.fates))
    result = np.where(
        np.concatenate(has_candidate), LOSS_STAGES.index('suppression'), np.concatenate(lost_at)
    )

    method = stages.suppression
    method = method and replace(method, method=method.method._replace(max_num=UNLIMITED))
    for stage, limits in (('conf_thr', Limits()), ('caps', Limits(stages.limits.conf_thr))):
        looser = replace(stages, suppression=method, limits=limits)
        is_matched = trials.match(
            shard, [refinement.run(candidates, looser) for candidates in relevant]
        )[1]
        result[is_matched] = LOSS_STAGES.index(stage)
    result[is_detected] = LOSS_STAGES.index('found')
    return result[shard.truth.kinds == OBJECT]


def _of_classes(candidates: Instances, labels: np.ndarray, stages: Stages) -> Instances:
    """Drop the candidates of classes that cannot affect the objects with these labels."""
    if stages.suppression is not None and stages.suppression.mixes_classes:
        return candidates
    return candidates[np.isin(candidates.labels, labels)]
