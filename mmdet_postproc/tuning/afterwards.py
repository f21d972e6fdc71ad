"""Heads that go on to change each detection after the plugin: its box, or its score.

What they make of a box does not depend on the other boxes. So collection lets every candidate
through once, and ``Candidates.afterwards`` keeps the outcome for any setting that moves no box.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..core import pipeline
from ..core.candidates import Candidates, Detections
from ..core.options import Stages
from ..errors import InputError

#: The head's later layers run on all of an image's candidates at once.
MOST_CANDIDATES = 5000
#: What collection runs in place of the head's own stages.
EVERY_CANDIDATE = Stages(max_candidates=MOST_CANDIDATES)


def require_unmoved(stages: Stages) -> None:
    movers = {
        'voting': stages.voting is not None,
        'box_correction': stages.box_correction is not None,
        "nms.type='wbf'": stages.suppression is not None and stages.suppression.type == 'wbf',
    }
    if any(movers.values()):
        raise InputError(
            f'tune cannot follow {" and ".join(filter(movers.get, movers))} on this head, whose '
            'later layers would have to run again on each moved box. Leave that out'
        )


def with_outcome(found: Candidates, passed: Detections, result: Any) -> Candidates:
    """``passed`` is what the plugin gave the head, and ``result`` what the detector reported."""
    if len(found.scores) > MOST_CANDIDATES:
        raise InputError(
            f'an image has {len(found.scores):,} candidates, and tune runs the later layers of '
            f'this head on at most {MOST_CANDIDATES:,}: raise score_thr, or set nms_pre'
        )
    # mmdet 2 reports class by class.
    ours, theirs = (np.argsort(each.labels, kind='stable') for each in (passed, result))
    if not np.array_equal(passed.labels[ours], result.labels[theirs]):
        raise InputError('the detector adds or drops detections after the plugin: tune --results')
    own = passed.scores[ours]
    scales = np.divide(result.scores[theirs], own, np.ones_like(own), where=own != 0)
    table = np.column_stack((found.boxes, np.ones_like(found.scores)))
    table[passed.rows[ours]] = np.column_stack((result.boxes[theirs], scales))
    return found._replace(afterwards=table)


def run(found: Candidates, stages: Stages, final_scores: bool = False) -> Detections:
    """``pipeline.run``, with the boxes that the detector reports.

    The scores are those that ``conf_thr`` tests or, with ``final_scores``, the reported ones.
    """
    kept = pipeline.run(found, stages)
    if found.afterwards is None:
        return kept
    own = found.afterwards[kept.rows]
    scores = kept.scores * own[:, 4] if final_scores else kept.scores
    order = np.argsort(-scores, kind='stable')
    return Detections(own[order, :4], scores[order], kept.labels[order], kept.rows[order])
