"""The fast decoding paths match mmdet's tensor operations."""

import numpy as np
import pytest
import torch
from bench import row_heads, zoo
from toy import METAS, assert_identical, results, scene

from mmdet_postproc.heads.coders import from_bins
from mmdet_postproc.heads.family import Picks


def through_tensors(head):
    """Any override of ``postproc_decode`` gets tensors."""
    decode = head.postproc_decode
    head.postproc_decode = lambda picks: decode(picks)


@pytest.mark.parametrize('name', ['FCOSHead', 'RetinaHead', 'YOLOFHead'])
def test_arrays_and_tensors_give_the_same_boxes(name):
    head = zoo.build_twin(name)
    outputs = scene(head)
    from_arrays = results(head, outputs, rescale=True)
    through_tensors(head)
    assert_identical(results(head, outputs, rescale=True), from_arrays)


def test_yolox_keeps_a_decoding_of_its_own():
    head = zoo.build_twin('YOLOXHead', dict(nms=None))
    outputs, decode = scene(head), head._bbox_decode
    usual = results(head, outputs)[0].boxes
    head._bbox_decode = lambda priors, preds: decode(priors, preds) + 1
    assert len(usual)
    assert np.allclose(results(head, outputs)[0].boxes, usual + 1, rtol=0, atol=1e-3)


def test_arrays_and_tensors_give_the_same_boxes_of_queries():
    head = row_heads.build_query('DETRHead', True)
    outputs = row_heads.query_outputs(head, 50, 0, len(METAS))
    from_arrays = results(head, outputs)
    through_tensors(head)
    assert_identical(results(head, outputs), from_arrays)


@pytest.mark.parametrize('count', [1, 64, 301])
@pytest.mark.parametrize('spread', [0, 3, 1000])
def test_gfls_distances_for_any_logits(count, spread):
    head, generator = zoo.build('GFLHead'), torch.Generator().manual_seed(count)
    preds = spread * torch.randn(count, 68, generator=generator)
    preds[0, [3, 20, 40]] = torch.tensor([np.nan, np.inf, -np.inf])
    anchors, levels = torch.rand(count, 4, generator=generator), torch.arange(count) % 2
    picks = Picks(anchors, preds, levels, torch.tensor([[1.0, 1], [2, 2]]), (9, 9))
    centres, distances = from_bins(head, picks)
    assert torch.equal(centres, head.anchor_center(anchors))
    expected = head.integral(preds) * picks.strides[:, :1]
    assert torch.allclose(distances, expected, rtol=0, atol=3e-5, equal_nan=True)
