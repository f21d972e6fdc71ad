"""Heads that refine each detection after the plugin: its box, or its score.

What they make of a box does not depend on the other boxes. So collection lets every candidate
through once, and stores the result as the column ``refined``. That holds for any setting that
moves no box.
"""

from __future__ import annotations

import numpy as np

from ..core import pipeline
from ..core.instances import Instances
from ..core.stages.max_candidates import MaxCandidates
from ..core.stages.order import Stages
from ..errors import InputError
from ..runtime.common import Prediction

#: The column of (n, 5) float32: each candidate's refined box, and what its score is multiplied by.
REFINED = 'refined'
#: The head's later layers run on all of an image's candidates at once.
MAX_CANDIDATES = 5000
#: What collection runs in place of the head's own stages.
EVERY_CANDIDATE = Stages(max_candidates=MaxCandidates(MAX_CANDIDATES))


def require_unmoved(stages: Stages) -> None:
    """Refuse stages that move boxes, whose refinement has not been stored."""
    options = list(filter(None, (stage.moves_boxes for stage in stages)))
    if options:
        raise InputError(
            f'tune cannot follow {" and ".join(options)} on this head, whose later layers would '
            'have to run again on each moved box. Leave that out'
        )


def with_refined(found: Instances, passed: Instances, result: Prediction) -> Instances:
    """``passed`` is what the plugin gave the head, and ``result`` what the detector reported."""
    if len(found) > MAX_CANDIDATES:
        raise InputError(
            f'an image has {len(found):,} candidates, and tune runs the later layers of '
            f'this head on at most {MAX_CANDIDATES:,}: raise score_thr, or set nms_pre'
        )
    # mmdet 2 reports class by class.
    ours, theirs = (np.argsort(labels, kind='stable') for labels in (passed.labels, result.labels))
    if not np.array_equal(passed.labels[ours], result.labels[theirs]):
        raise InputError('the detector adds or drops detections after the plugin: tune --results')
    own = passed.scores[ours]
    scales = np.divide(result.scores[theirs], own, np.ones_like(own), where=own != 0)
    table = np.column_stack((found.boxes, np.ones_like(found.scores)))
    table[passed.indices[ours]] = np.column_stack((result.boxes[theirs], scales))
    return found.replace(**{REFINED: table})


def run(found: Instances, stages: Stages, final_scores: bool = False) -> Instances:
    """``pipeline.run``, with the boxes that the detector reports.

    The scores are those that ``conf_thr`` tests or, with ``final_scores``, the reported ones.
    """
    kept = pipeline.run(found, stages)
    refined = kept.columns.get(REFINED)
    if refined is None:
        return kept
    scores = kept.scores * refined[:, 4] if final_scores else kept.scores
    return kept.replace(boxes=refined[:, :4], scores=scores)[np.argsort(-scores, kind='stable')]
