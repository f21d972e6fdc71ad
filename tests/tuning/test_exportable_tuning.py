"""``tune --exportable``."""

import pytest
from made_up import START, generated, trials_of

from mmdet_postproc import OptionError
from mmdet_postproc.tuning import Plan, search

pytestmark = pytest.mark.one_stack


def test_the_search_leaves_out_only_what_has_no_graph_form():
    def methods(**keys):
        plan = Plan('map', nms_iou=[0.5], folds=2, calibrate=False, **keys)
        cells = search(trials_of(generated(12), 'abc'), plan).grid.cells
        return {cell.test_cfg['nms']['type'] for cell in cells}

    assert methods() - methods(exportable=True) == {'wbf'}


def test_a_start_that_has_none_is_refused():
    trials = trials_of(generated(12), 'abc', start=dict(START, nms=dict(type='wbf')))
    with pytest.raises(OptionError, match="the config has nms.type='wbf'"):
        search(trials, Plan(exportable=True))
