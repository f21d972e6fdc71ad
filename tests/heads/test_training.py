"""Training is unchanged, also where FCOS proposes for Faster R-CNN (which stock mmdet 2 cannot)."""

import pytest
import torch
from bench import row_heads, zoo
from toy import flat, only_mmdet3

BOXES, LABELS = torch.tensor([[8.0, 8, 60, 70], [50, 40, 120, 110]]), torch.tensor([0, 0])


def step(model):
    """The losses and the detections for one image."""
    torch.manual_seed(0)
    image = torch.randn(1, 3, 128, 128)
    meta = dict(zoo.meta(128, 128, (1, 1)), pad_shape=(128, 128, 3))
    if zoo.MMDET2:
        losses = model.forward_train(image, [meta], [BOXES], [LABELS])
        return losses, torch.cat([*map(torch.from_numpy, model.simple_test(image, [meta])[0])])
    from mmdet.structures import DetDataSample
    from mmengine.structures import InstanceData

    samples = [DetDataSample(metainfo=meta, gt_instances=InstanceData(bboxes=BOXES, labels=LABELS))]
    return model.loss(image, samples), model.predict(image, samples)[0].pred_instances.bboxes


def detector(as_rpn, kind):
    config = zoo.model_config('FCOSHead')
    head = zoo.ConfigDict(config.bbox_head, type=kind, norm_on_bbox=False)
    if as_rpn:
        neck = config.neck
        path = min(zoo.PACKAGED.glob('faster_rcnn/faster?rcnn_r50_fpn_1x_coco.py'))
        config = zoo.Config.fromfile(str(path)).model
        config.neck, head.num_classes = neck, 1
        config.roi_head.bbox_roi_extractor.featmap_strides = [8, 16, 32, 64]
        config.train_cfg.rcnn.sampler.num = config.test_cfg.rpn.max_per_img = 16
        config.test_cfg.rpn.score_thr = config.train_cfg.rpn_proposal.score_thr = 0
        config.test_cfg.rcnn.score_thr = 0
    config['rpn_head' if as_rpn else 'bbox_head'] = head
    config.backbone.update(depth=18, init_cfg=None)
    config.neck.in_channels = [64, 128, 256, 512]
    torch.manual_seed(0)
    return zoo.REGISTRY.build(config)


@pytest.mark.parametrize('as_rpn', [False, pytest.param(True, marks=only_mmdet3)])
def test_losses_and_detections_equal_stock(as_rpn):
    models = [detector(as_rpn, kind) for kind in ('PostProcFCOSHead', 'FCOSHead')]
    for model in models:
        (model.rpn_head if as_rpn else model.bbox_head).conv_reg.bias.data.fill_(3)
    (losses, boxes), (stock_losses, stock_boxes) = map(step, models)
    assert losses.keys() == stock_losses.keys()
    for name, loss in losses.items():
        assert torch.allclose(loss, stock_losses[name]), name
    assert len(boxes) > 0
    assert torch.allclose(boxes, stock_boxes, atol=1e-3)
    sum(loss for name, loss in losses.items() if 'loss' in name).backward()
    assert models[0].neck.lateral_convs[0].conv.weight.grad.abs().sum() > 0


@pytest.mark.parametrize('name', ['StandardRoIHead', 'CascadeRoIHead, SABL'])
def test_a_two_stage_detector_trains_and_predicts_as_stock(name):
    def built(prefix):
        config = row_heads.model_config(name)
        config.backbone.update(depth=18, init_cfg=None)
        config.neck.in_channels = [64, 128, 256, 512]
        config.train_cfg.rpn_proposal.max_per_img = config.test_cfg.rpn.max_per_img = 16
        config.test_cfg.rcnn.update(score_thr=0, max_per_img=-1)
        for head in (config.rpn_head, config.roi_head):
            head.type = prefix + head.type
        torch.manual_seed(0)
        return zoo.REGISTRY.build(config)

    (losses, boxes), (stock_losses, stock_boxes) = map(step, map(built, ('PostProc', '')))
    assert losses.keys() == stock_losses.keys()
    for key, loss in losses.items():
        assert all(map(torch.allclose, flat([loss]), flat([stock_losses[key]]))), key
    assert len(boxes) > 0
    assert torch.allclose(*(each.sort(0).values for each in (boxes, stock_boxes)), atol=1e-3)
