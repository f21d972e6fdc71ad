"""One setting in detail: its COCO mAP, its curves, and where it loses objects."""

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
from .result import Profile

CONFIDENCES = np.linspace(0, 1, 101)
#: Where an object's way ends. The first three are the store's own values.
FATES = (
    'no_box',
    'score_thr',
    'nms_pre',
    'min_bbox_size',
    'suppression',
    'conf_thr',
    'caps',
    'found',
)


def profile(trials: Trials, setting: Setting) -> Profile:
    """It reads the store once, which for a large one is most of the work."""
    stages, unthresholded = trials.stages(setting), trials.stages(changed(setting, conf_thr=None))
    parts, fates = [], []
    for shard in trials.shards(stages):
        found = [refinement.run(each, stages) for each in shard.candidates]
        more = [refinement.run(each, unthresholded) for each in shard.candidates]
        final = found
        if trials.is_rescored:
            final = [refinement.run(each, stages, True) for each in shard.candidates]
        outcome, is_found = trials.match(shard, found)
        parts.append((outcome, trials.match(shard, final, True)[0], trials.match(shard, more)[0]))
        fates.append(_fates(trials, shard, stages, is_found))
    trials.after_pass()
    plain, coco, longer = map(Outcome.joined, zip(*parts))
    everything = np.ones(trials.images)
    caps = stages.limits.max_per_class.tolist() or [UNLIMITED] * trials.classes
    losses = np.bincount(np.concatenate(fates), minlength=len(FATES))
    return Profile(
        mean_ap=MeanAP().scorer(trials, coco)(everything)[0],
        ap50=MeanAP(ap50=True).scorer(trials, coco)(everything)[0],
        counts=trials.counts(plain),
        conf_thr=np.broadcast_to(stages.limits.conf_thr, trials.classes),
        max_per_class=[None if cap == UNLIMITED else cap for cap in caps],
        curves=trials.counts_from(CONFIDENCES, longer),
        losses=dict(zip(FATES, losses.tolist())),
    )


def _fates(trials: Trials, shard: Shard, stages: Stages, is_found: np.ndarray) -> np.ndarray:
    """For each object, the stage after the last that still had it."""
    fates, near, narrow = [], [], []
    for image in shard.images():
        found = image.candidates
        if stages.max_candidates is not None:
            found = strongest(found, stages.max_candidates.count)
        narrow.append(_of_classes(found, image.truth.labels, stages))
        usable = pipeline.run(narrow[-1], replace(stages, consensus=None), with_nms=False)
        own = image.truth.boxes, image.truth.labels, MATCH_IOU
        near.append(covered(usable.boxes, usable.labels, *own))
        is_cut = (image.fates == SELECTED) & ~covered(found.boxes, found.labels, *own)
        fates.append(np.where(is_cut, FATES.index('nms_pre'), image.fates))
    result = np.where(np.concatenate(near), FATES.index('suppression'), np.concatenate(fates))

    method = stages.suppression
    method = method and replace(method, method=method.method._replace(max_num=UNLIMITED))
    for fate, limits in (('conf_thr', Limits()), ('caps', Limits(stages.limits.conf_thr))):
        looser = replace(stages, suppression=method, limits=limits)
        has_it = trials.match(shard, [refinement.run(found, looser) for found in narrow])[1]
        result[has_it] = FATES.index(fate)
    result[is_found] = FATES.index('found')
    return result[shard.truth.kinds == OBJECT]


def _of_classes(found: Instances, labels: np.ndarray, stages: Stages) -> Instances:
    """Without the classes that cannot affect these, which in an image are most of them."""
    if stages.suppression is not None and stages.suppression.mixes_classes:
        return found
    return found[np.isin(found.labels, labels)]
