"""``postproc.max_candidates``."""

import numpy as np
import pytest

from mmdet_postproc.core import pipeline
from mmdet_postproc.core.config.traits import HeadTraits
from mmdet_postproc.core.instances import Instances
from mmdet_postproc.core.options import parse

pytestmark = pytest.mark.one_stack


@pytest.mark.parametrize(
    'count, rows', [(0, []), (1, [2]), (2, [2, 3]), (3, [2, 3, 4]), (9, [1, 2, 3, 4])]
)
def test_the_product_chooses_whatever_the_fusion_and_the_earlier_wins_a_tie(count, rows):
    scores, factors = np.float32([[np.nan, 0.9, 0.8, 0.5, 0.4], [1, 0.1, 0.5, 0.4, 0.5]])
    boxes = np.tile(np.float32([0, 0, 9, 9]), (5, 1))
    cfg = dict(nms=None, postproc=dict(fusion='none', max_candidates=count))
    stages = parse(cfg, HeadTraits(has_factor=True)).stages
    kept = pipeline.run(Instances(boxes, scores, np.zeros(5, np.int64), factors), stages)
    assert kept.indices.tolist() == rows
    assert kept.scores.tolist() == scores[rows].tolist()
