"""The walk over mmdet's own configs, on a sample of them."""

import pytest
import walk_configs
from bench import zoo
from toy import only_mmdet3

from mmdet_postproc.heads.query.families import Query

pytestmark = [only_mmdet3, pytest.mark.one_stack, pytest.mark.filterwarnings('ignore')]
SAMPLE = [
    'htc/htc_r50_fpn_1x_coco.py',
    'dab_detr/dab-detr_r50_8xb2-50e_coco.py',
    'tood/tood_r50_fpn_1x_coco.py',
    'ocsort/ocsort_yolox_x_8xb4-amp-80e_crowdhuman-mot17halftrain_test-mot17halfval.py',
    'solo/solo_r50_fpn_1x_coco.py',
]


def test_it_counts_served_and_refused_configs(capsys):
    assert walk_configs.walk(zoo.PACKAGED / name for name in SAMPLE) == 0
    output = capsys.readouterr().out
    assert '4 of 5 served' in output
    assert '5 distinct heads' in output


def test_a_twin_that_differs_is_broken(capsys, monkeypatch):
    monkeypatch.setattr(Query, 'decode_arrays', lambda self, selected, *_: selected.preds)
    assert walk_configs.walk([zoo.PACKAGED / SAMPLE[1]]) == 1
    assert 'has no match' in capsys.readouterr().out
