"""Twins with options through mmdeploy's own ``torch2onnx``, against PyTorch."""

import pytest
import torch
from bench.export import deploy_config

from mmdet_postproc import OptionError, runtime
from mmdet_postproc.export.batches import Batch
from mmdet_postproc.export.compat import predictions, prepared
from mmdet_postproc.export.onnx_file import session
from mmdet_postproc.export.verify import unmatched

apis = pytest.importorskip('mmdeploy.apis', reason='mmdeploy has no release for this stack')
pytestmark = pytest.mark.filterwarnings('ignore')
SOFT = dict(type='soft_nms', method='gaussian', class_agnostic=True)
POSTPROC = dict(
    consensus=0.3,
    voting='score',
    max_per_class=[20, 2, 2],
    conf_thr=0.02,
    box_correction=(-0.1, -0.05, 0.1, 0.2),
)


def plugin_config(assets, name):
    config = runtime.load_config(assets / 'configs' / runtime.NAME / f'{name}.py')
    return runtime.to_plugin(config)


def assert_deploys(config, checkpoint, assets, folder, batch=2):
    images = sorted((assets / 'bccd' / 'images').glob('*.jpg'))[:3]
    file = folder / 'config.py'
    config.dump(str(file))
    with runtime.quiet():
        arguments = str(images[0]), str(folder), 'model.onnx', deploy_config(), str(file)
        apis.torch2onnx(*arguments, str(checkpoint), device='cpu')
    graph = session((folder / 'model.onnx').read_bytes())
    assert [port.name for port in (*graph.get_inputs(), *graph.get_outputs())] == [
        *('input', 'dets', 'labels')
    ]
    detector = runtime.build_detector(config, checkpoint)
    pixels = torch.cat([prepared(config, detector, str(path)).input for path in images[1:]])
    pixels = pixels[:batch, :, :224, :288].contiguous()  # not the size that was traced
    whole = Batch(pixels, torch.tensor([[224, 288]] * batch), torch.ones(batch, 2))
    outputs = graph.run(None, dict(input=pixels.numpy()))
    for expected, dets, labels in zip(predictions(detector, whole), *outputs):
        dets, labels = dets[dets[:, 4] > 0], labels[dets[:, 4] > 0]
        assert len(expected.scores) > 5
        assert unmatched(expected, runtime.Prediction(dets[:, :4], dets[:, 4], labels), 0.05) == 0


@pytest.mark.one_stack
@pytest.mark.parametrize('options', [{}, dict(nms=SOFT, postproc=POSTPROC)])
def test_a_dense_head(options, assets, tmp_path):
    config = plugin_config(assets, 'fcos_r18_bccd')
    config.model.test_cfg = runtime.ConfigDict({**config.model.test_cfg, **options})
    assert_deploys(config, assets / 'weights' / 'fcos_r18_bccd.pth', assets, tmp_path)


def two_stage_config(assets):
    config = plugin_config(assets, 'faster_rcnn_r18_bccd')
    config.model.test_cfg.rcnn = dict(score_thr=0.02, nms=SOFT, max_per_img=50, postproc=POSTPROC)
    return config


@pytest.mark.one_stack
def test_faster_rcnn(assets, tmp_path):
    checkpoint = assets / 'weights' / 'faster_rcnn_r18_bccd.pth'
    assert_deploys(two_stage_config(assets), checkpoint, assets, tmp_path)


def test_faster_rcnn_with_merged_classes(assets, tmp_path):
    config = two_stage_config(assets)
    config.model.test_cfg.rcnn['postproc'] = dict(keep_classes=[1], merge_classes={'1': [0]})
    assert_deploys(config, assets / 'weights' / 'faster_rcnn_r18_bccd.pth', assets, tmp_path)


def test_options_behind_a_stock_rpn_are_refused(assets, tmp_path):
    """mmdeploy would give it other proposals, which costs the tuned Faster R-CNN 1.2 mAP."""
    config = two_stage_config(assets)
    config.model.rpn_head.type = 'RPNHead'
    with pytest.raises(OptionError, match="rpn_head to 'PostProcRPNHead'"):
        assert_deploys(config, assets / 'weights' / 'faster_rcnn_r18_bccd.pth', assets, tmp_path)


def test_cascade_rcnn(assets, tmp_path):
    """Both stages are the trained Faster R-CNN's box head, with its first class's regression."""
    config = two_stage_config(assets)
    head, config.model.type, config.model.train_cfg = config.model.roi_head, 'CascadeRCNN', None
    head.update(type='PostProcCascadeRoIHead', num_stages=2, stage_loss_weights=[1, 1])
    head.bbox_head = [dict(head.bbox_head, reg_class_agnostic=True)] * 2
    content = torch.load(assets / 'weights' / 'faster_rcnn_r18_bccd.pth')
    content['state_dict'] = {
        key.replace('.bbox_head.', f'.bbox_head.{stage}.'): value[:4] if 'fc_reg' in key else value
        for key, value in content['state_dict'].items()
        for stage in range(2)
    }
    torch.save(content, tmp_path / 'cascade.pth')
    batch = 1 if runtime.NAME == 'mmdet2' else 2  # mmdeploy 0.14 takes one image for a cascade
    assert_deploys(config, tmp_path / 'cascade.pth', assets, tmp_path, batch)


@pytest.mark.one_stack
def test_options_are_refused_for_a_backend_that_was_not_tested(assets, tmp_path):
    config = plugin_config(assets, 'fcos_r18_bccd')
    config.model.test_cfg.postproc = POSTPROC
    image = str(min((assets / 'bccd' / 'images').glob('*.jpg')))
    deploy = deploy_config(backend_config=dict(type='pplnn'))
    with pytest.raises(OptionError, match='exported with consensus.*this backend of mmdeploy'):
        apis.torch2onnx(image, str(tmp_path), 'model.onnx', deploy, config, None, device='cpu')
