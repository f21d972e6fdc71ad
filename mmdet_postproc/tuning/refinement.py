"""Support for heads that refine each detection's box or score after the plugin.

A box's refinement does not depend on the other boxes. So collection refines every candidate once,
and stores the result in the column ``refined``. It is valid for any setting that moves no box.
"""

from __future__ import annotations

import numpy as np

from ..core import pipeline
from ..core.instances import Instances
from ..core.stages.max_candidates import MaxCandidates
from ..core.stages.order import Stages
from ..errors import InputError
from ..runtime.common import Prediction

#: The name of an (n, 5) float32 column: each candidate's refined box and score multiplier.
REFINED = 'refined'
#: The refinement layers run on all of an image's candidates at once.
MAX_CANDIDATES = 5000
#: Replaces the head's stages during collection, so that every candidate is refined.
EVERY_CANDIDATE = Stages(max_candidates=MaxCandidates(MAX_CANDIDATES))


def require_unmoved(stages: Stages) -> None:
    """Refuse stages that move boxes, whose refinement has not been stored."""
    options = list(filter(None, (stage.moves_boxes for stage in stages)))
    if options:
        raise InputError(
            f'tune cannot follow {" and ".join(options)} on this head, whose later layers would '
            'have to run again on each moved box. Remove it from test_cfg'
        )


def with_refined(candidates: Instances, passed: Instances, result: Prediction) -> Instances:
    """Add the ``refined`` column to an image's candidates.

    Args:
        candidates: All candidates of the image.
        passed: The detections that the plugin returned to the head.
        result: The detections that the detector reported.
    """
    if len(candidates) > MAX_CANDIDATES:
        raise InputError(
            f'an image has {len(candidates):,} candidates, and tune runs the later layers of '
            f'this head on at most {MAX_CANDIDATES:,}: raise score_thr, or set nms_pre'
        )
    # mmdet 2 reports class by class.
    passed_order, result_order = (
        np.argsort(labels, kind='stable') for labels in (passed.labels, result.labels)
    )
    if not np.array_equal(passed.labels[passed_order], result.labels[result_order]):
        raise InputError(
            'the detector adds or drops detections after the plugin: use tune --results'
        )
    scores = passed.scores[passed_order]
    scales = np.divide(result.scores[result_order], scores, np.ones_like(scores), where=scores != 0)
    table = np.column_stack((candidates.boxes, np.ones_like(candidates.scores)))
    table[passed.indices[passed_order]] = np.column_stack((result.boxes[result_order], scales))
    return candidates.replace(**{REFINED: table})


def run(candidates: Instances, stages: Stages, final_scores: bool = False) -> Instances:
    """``pipeline.run``, with the boxes that the detector reports.

    The scores are those that ``conf_thr`` tests or, with ``final_scores``, the reported ones.
    """
    kept = pipeline.run(candidates, stages)
    refined = kept.columns.get(REFINED)
    if refined is None:
        return kept
    scores = kept.scores * refined[:, 4] if final_scores else kept.scores
    return kept.replace(boxes=refined[:, :4], scores=scores)[np.argsort(-scores, kind='stable')]
