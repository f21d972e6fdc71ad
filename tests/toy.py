"""A one-level head fed with detections that a reader can check by hand."""

import numpy as np
import pytest
import torch
from bench import scenes, zoo
from bench.heads import mapped

from mmdet_postproc.stack import MMDET2

only_mmdet3 = pytest.mark.skipif(MMDET2, reason='needs mmdet 3')
only_mmdet2 = pytest.mark.skipif(not MMDET2, reason='needs mmdet 2')
SINGLE_HOOK = '_get_bboxes_single' if MMDET2 else '_predict_by_feat_single'
BATCH_HOOK = 'get_bboxes' if MMDET2 else 'predict_by_feat'
A, B, C = (0, 0, 10, 10), (20, 0, 30, 10), (40, 0, 50, 10)
METAS = [zoo.meta(120, 155), zoo.meta(128, 140, (0.5, 0.75))]


def fcos(kind='PostProcFCOSHead', classes=3, **test_cfg):
    """Its boxes are not clipped."""
    coder = dict(type='DistancePointBBoxCoder', clip_border=False)
    small = dict(in_channels=1, feat_channels=1, stacked_convs=1, norm_cfg=None, strides=[8])
    return zoo.build('FCOSHead', kind, test_cfg, num_classes=classes, bbox_coder=coder, **small)


def maps(head, rows):
    """One prior for each (box, label, class score, centerness)."""
    cls = torch.full((1, head.num_classes, 1, len(rows)), -100.0)
    distances, factors = torch.zeros(1, 4, 1, len(rows)), torch.zeros(1, 1, 1, len(rows))
    for i, ((x1, y1, x2, y2), label, score, factor) in enumerate(rows):
        x, y = 8 * i + 4, 4
        cls[0, label, 0, i], factors[0, 0, 0, i] = torch.tensor([score, factor]).logit()
        distances[0, :, 0, i] = torch.tensor([x - x1, y - y1, x2 - x, y2 - y])
    return [cls], [distances], [factors]


def detect(rows, head=None, **test_cfg):
    head = head or fcos(**test_cfg)
    return zoo.unpack(zoo.predict(head, maps(head, rows), [zoo.meta(100, 100)])[0])


def scores(rows, head=None, **test_cfg):
    return np.round(detect(rows, head, **test_cfg).scores.astype(float), 4).tolist()


def scene(head, seed=0, objects=12):
    return scenes.head_outputs(head, (128, 160), objects, seed, batch=len(METAS))


def results(head, outputs, **kwargs):
    return [zoo.unpack(result) for result in zoo.predict(head, outputs, METAS, **kwargs)]


def flat(outputs):
    tensors = []
    mapped(tensors.append, outputs)
    return tensors


def assert_same(ours, theirs, cap=None):
    assert [zoo.mismatch(a, b, cap) for a, b in zip(ours, theirs)] == [None] * len(theirs)
    assert sum(len(result.scores) for result in theirs) > 0


def assert_identical(ours, theirs):
    assert len(ours) == len(theirs)
    for a, b in zip(ours, theirs):
        assert all(map(np.array_equal, a, b))
