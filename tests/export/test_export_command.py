"""``mmdet-postproc export``, on the demo's toy detector and on real ones."""

import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import torch
from bench import row_heads, zoo
from bench.export import mean_ap
from mmcv.ops import deform_conv2d, modulated_deform_conv2d
from mmdet.models import FCOSHead, ResNet
from toy import BATCH_HOOK, only_mmdet3

from mmdet_postproc import PostProcMixin, register_fusion, runtime
from mmdet_postproc.cli import main
from mmdet_postproc.demo import CHECKPOINT, CONFIGS, scenes
from mmdet_postproc.export import deformable
from mmdet_postproc.export.compat import predictions, prepared
from mmdet_postproc.export.verify import unmatched

pytestmark = pytest.mark.filterwarnings('ignore')
TOY = CONFIGS / f'{runtime.NAME}.py'
MANUAL = Path(__file__).parents[2] / 'docs' / 'export.md'
SOFT = 'model.test_cfg.nms.type=soft_nms'
TUNED = [SOFT, 'model.test_cfg.postproc.consensus=0.4', 'model.test_cfg.postproc.voting=score']


@pytest.fixture(scope='module')
def picture(tmp_path_factory):
    path = tmp_path_factory.mktemp('pictures') / 'scène 1.png'
    path.write_bytes(
        cv2.imencode('.png', scenes.generate(np.random.default_rng(0), 192, 128).image)[1]
    )
    return path


@pytest.fixture
def export(tmp_path, picture, capsys):
    """Returns the exit status, and what was printed."""

    def run(*arguments, config=TOY, checkpoint=CHECKPOINT, images=(picture,), options=()):
        command = ['export', config, checkpoint, '--out', run.out, *arguments]
        if images:
            command += ['--images', *images]
        if options:
            command += ['--cfg-options', *options]
        return main(list(map(str, command))), ''.join(capsys.readouterr())

    run.out = tmp_path / 'out' / 'model.onnx'
    run.out.parent.mkdir()
    return run


def shapes(path):
    graph = onnx.load(str(path)).graph
    ports = {port.name: port.type.tensor_type.shape.dim for port in (*graph.input, *graph.output)}
    return {
        name: [side.dim_param or side.dim_value for side in dims] for name, dims in ports.items()
    }


@pytest.mark.one_stack
def test_a_stock_config_gives_the_documented_graph(export):
    status, text = export()
    assert status == 0, text
    assert re.search(r'1x3x128x192 +(\d+) boxes +\1 boxes +0 .*\n2x3x256x448', text)
    assert shapes(export.out) == dict(
        input=['batch', 3, 'height', 'width'],
        img_shape=['batch', 2],
        scale_factor=['batch', 2],
        dets=['batch', 'detections', 5],
        labels=['batch', 'detections'],
    )
    model = onnx.load(str(export.out))
    assert [entry.domain for entry in model.opset_import] == ['']
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert metadata['test_cfg']['max_per_img'] == 300
    assert len(metadata['classes']) == 48
    assert metadata['preprocessing']['pipeline'][0] == dict(type='LoadImageFromFile')


@pytest.mark.one_stack
def test_a_fixed_input_and_names_that_stay_text(export):
    names = ['1', 'a "b"', 'é\\', *(f'c{i}' for i in range(45))]
    config = export.out.parent.parent / 'named.py'
    test_cfg = dict(postproc=dict(class_names=names, conf_thr={'1': 0.5}))
    config.write_text(f'_base_ = {str(TOY)!r}\nmodel = dict(test_cfg={test_cfg!a})\n')
    status, text = export(
        '--size', 96, 160, '--batch', 3, '--opset', 11, config=config, options=TUNED
    )
    assert status == 0, text
    assert (shapes(export.out)['input'], shapes(export.out)['dets'][0]) == ([3, 3, 96, 160], 3)
    metadata = {entry.key: entry.value for entry in onnx.load(str(export.out)).metadata_props}
    assert json.loads(metadata['classes']) == names


@zoo.REGISTRY.register_module()
class SizeFreezingResNet(ResNet):
    def forward(self, image):
        return super().forward(image * (128 / int(image.shape[2])))


@zoo.REGISTRY.register_module()
class ReversingHead(FCOSHead, PostProcMixin):
    pass


def reversing(self, *args, **kwargs):
    return getattr(super(ReversingHead, self), BATCH_HOOK)(*args, **kwargs)[::-1]


setattr(ReversingHead, BATCH_HOOK, reversing)
register_fusion('export_test')(np.minimum)


@pytest.mark.one_stack
@pytest.mark.parametrize(
    'option, message',
    [
        ('model.backbone.type=SizeFreezingResNet', 'the graph disagrees with PyTorch'),
        ('model.test_cfg.score_thr=1', 'finds nothing in the images'),
        ('model.bbox_head.type=ReversingHead', r'must return what super\(\) returns'),
    ],
)
def test_a_graph_that_fails_its_check_replaces_no_file(export, option, message):
    export.out.write_text('earlier')
    status, text = export(options=[option])
    assert status == 1
    assert re.search(message, text)
    assert [path.read_text() for path in export.out.parent.iterdir()] == ['earlier']


@pytest.mark.one_stack
def test_refusals_come_before_the_checkpoint_is_read(export):
    def refusal(*arguments, **keys):
        status, text = export(*arguments, checkpoint='absent.pth', **keys)
        assert (status, list(export.out.parent.iterdir())) == (1, [])
        return text

    def packaged(pattern):
        return min(zoo.PACKAGED.glob(f'{pattern}.py'))

    assert "'wbf' (it moves" in refusal(options=['model.test_cfg.nms.type=wbf'])
    assert 'NumPy function' in refusal(options=['model.test_cfg.postproc.fusion=export_test'])
    assert "mmdeploy's torch2onnx" in refusal(config=packaged('cascade_rcnn/*rcnn_r50_fpn_1x_coco'))
    assert 'cannot export masks' in refusal(config=packaged('solo/solo_r50_fpn_1x_coco'))
    assert 'from 1' in refusal('--batch', 0)
    assert 'give 11 or more' in refusal('--opset', 9)
    assert 'cannot write' in refusal('--out', export.out / 'below.onnx')
    assert f'would overwrite {TOY}' in refusal('--out', TOY)
    if not zoo.MMDET2:
        assert 'cannot export masks' in refusal(config=packaged('rtmdet/rtmdet-ins_tiny*'))


@pytest.mark.one_stack
def test_without_images_it_asks_for_some(export):
    status, text = export(images=())
    assert (status, 'give --images' in text) == (1, True)


@pytest.mark.parametrize(
    'name',
    [
        pytest.param(name, marks=[] if name == 'DETRHead' else [pytest.mark.one_stack])
        for name in ('DETRHead', 'DeformableDETRHead', 'DINOHead')
        if name in row_heads.QUERY_HEADS
    ],
)
def test_a_query_detector_masks_the_padding(name, export, tmp_path):
    """A small one with random weights. The command's own check has a padded batch."""
    if zoo.MMDET2 and name != 'DETRHead':
        pytest.skip('torch 1.11 cannot export grid_sample')
    model = row_heads.model_config(name)
    model.backbone.update(depth=18, stem_channels=8, base_channels=8, init_cfg=None)
    if zoo.MMDET2:
        model.bbox_head.in_channels = 64
    else:
        model.num_queries, model.neck.in_channels = (
            100,
            [16, 32, 64][-len(model.neck.in_channels) :],
        )
    for part in (model.bbox_head.transformer if zoo.MMDET2 else model).values():
        if isinstance(part, dict) and 'num_layers' in part:
            part['num_layers'] = 1
    config = runtime.load_config(TOY)
    config.model = model
    config.model.test_cfg = dict(max_per_img=20)
    config.dump(str(tmp_path / 'query.py'))
    torch.manual_seed(0)
    weights = runtime.build_detector(config).state_dict()
    for key in filter(re.compile('level_embed').search, weights):  # it starts as raw memory
        weights[key].normal_()
    torch.save(weights, tmp_path / 'query.pth')
    status, text = export(config=tmp_path / 'query.py', checkpoint=tmp_path / 'query.pth')
    assert status == 0, text
    assert re.search(r'2x3x\S+ +40 boxes +40 boxes +0 ', text)


@pytest.mark.parametrize('layout', [(1, 1, 1, 1, 1), (2, (2, 1), (2, 1), 2, 2)])
def test_deformable_convolutions_equal_mmcvs(layout):
    torch.manual_seed(0)
    image, weight, bias = (
        torch.randn(2, 4, 7, 6),
        torch.randn(6, 4 // layout[3], 3, 3),
        torch.randn(6),
    )
    size = torch.nn.functional.conv2d(image, weight, None, *layout[:4]).shape[2:]
    offset, mask = 3 * torch.randn(2, 18 * layout[4], *size), torch.rand(2, 9 * layout[4], *size)
    expected = deform_conv2d(image, offset, weight, *layout)
    torch.testing.assert_close(
        deformable.convolved(image, offset, None, weight, None, *layout),
        expected,
        atol=1e-4,
        rtol=0,
    )
    arguments = image, offset, mask, weight, bias, *layout
    expected = modulated_deform_conv2d(*arguments)
    torch.testing.assert_close(deformable.convolved(*arguments), expected, atol=1e-4, rtol=0)


@pytest.mark.one_stack
def test_a_network_with_deformable_convolutions(export, tmp_path):
    option = 'model.bbox_head.dcn_on_last_conv=True'
    config = runtime.load_config(TOY, {option.partition('=')[0]: True})
    weights = {
        **runtime.build_detector(config).state_dict(),
        **torch.load(CHECKPOINT)['state_dict'],
    }
    for key in filter(re.compile('conv_offset.bias').search, weights):
        weights[key] = torch.linspace(0, 2, len(weights[key]))
    torch.save(weights, tmp_path / 'deformable.pth')
    status, text = export(checkpoint=tmp_path / 'deformable.pth', options=[option])
    assert status == 0, text


def without_torch(folder):
    """A Python that finds the standard library, NumPy, OpenCV and ONNX Runtime, and no more."""
    packages = folder / 'packages'
    packages.mkdir()
    for name in ('numpy', 'cv2', 'onnxruntime'):
        file = Path(importlib.import_module(name).__file__)
        home = file.parent if file.stem == '__init__' else file
        for part in (home, *home.parent.glob('*.libs')):
            if not (packages / part.name).exists():
                (packages / part.name).symlink_to(part)

    def run(*arguments):
        command, env = (
            [sys.executable, '-S', *map(str, arguments)],
            dict(os.environ, PYTHONPATH=str(packages)),
        )
        return subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True)

    assert "No module named 'torch'" in run('-c', 'import torch').stderr
    return run


@pytest.mark.parametrize(
    'name, image',
    [
        pytest.param('fcos_r18_bccd', 'bccd/images', marks=pytest.mark.one_stack),
        ('yolox_nano_coco', 'coco/val2017'),
    ],
)
def test_the_manuals_script_runs_without_torch(name, image, export, assets, tmp_path):
    config, checkpoint = (
        assets / 'configs' / runtime.NAME / f'{name}.py',
        assets / 'weights' / f'{name}.pth',
    )
    image = min((assets / image).glob('*.jpg'))
    status, text = export(config=config, checkpoint=checkpoint, images=[image])
    assert status == 0, text
    (tmp_path / 'detect.py').write_text(
        re.search('```python\n(.*?)```', MANUAL.read_text('utf-8'), re.S)[1]
    )
    done = without_torch(tmp_path)('detect.py', export.out, image)
    assert done.returncode == 0, done.stderr
    rows = list(map(json.loads, done.stdout.splitlines()))

    config = runtime.load_config(config)
    detector, names = (
        runtime.build_detector(config, checkpoint),
        runtime.declared_names(config, 'test'),
    )
    (expected,) = predictions(detector, prepared(config, detector, str(image)))
    expected = runtime.Prediction(*(field[expected.scores > 0.3] for field in expected))
    columns = zip(*((row['box'], row['score'], names.index(row['label'])) for row in rows))
    assert len(expected.scores) > 0
    assert unmatched(expected, runtime.Prediction(*map(np.array, columns)), 0.05) == 0


@only_mmdet3
@pytest.mark.one_stack
def test_the_map_of_a_tuned_graph_is_that_of_mmdets_test(export, assets, mmdet_test, monkeypatch):
    monkeypatch.chdir(assets)
    config, checkpoint = export.out.parent.parent / 'tuned.py', 'weights/atss_r18_bccd.pth'
    settings = runtime.to_plugin(runtime.load_config('configs/mmdet3/atss_r18_bccd.py'))
    settings.model.test_cfg.nms = dict(type='soft_nms', method='gaussian')
    settings.model.test_cfg.postproc = dict(consensus=0.4, voting='score')
    settings.test_dataloader.dataset.indices = 24
    settings.dump(str(config))
    assert export(config=config, checkpoint=checkpoint, images=())[0] == 0
    expected = mmdet_test(config, checkpoint)
    assert expected > 0.1
    for runner in ('onnxruntime', 'openvino'):
        assert mean_ap(export.out, settings, runner) == pytest.approx(expected, abs=0.001)


@pytest.mark.one_stack
@pytest.mark.parametrize('name', ['TOODHead', 'RepPointsHead'])
def test_a_head_with_deformable_layers_takes_other_sizes_and_batches(name, export, tmp_path):
    config = runtime.load_config(TOY)
    config.model = model = zoo.model_config(name)
    model.backbone.update(depth=18, stem_channels=8, base_channels=8, init_cfg=None)
    model.neck.update(in_channels=[8, 16, 32, 64], out_channels=32)
    model.bbox_head.update(in_channels=32, feat_channels=32, stacked_convs=1, num_classes=3)
    model.bbox_head.update(dict(point_feat_channels=32) if name == 'RepPointsHead' else {})
    model.test_cfg.update(nms_pre=50, max_per_img=20)
    config.dump(str(tmp_path / 'head.py'))
    torch.manual_seed(0)
    torch.save(runtime.build_detector(config).state_dict(), tmp_path / 'head.pth')
    status, text = export(config=tmp_path / 'head.py', checkpoint=tmp_path / 'head.pth')
    assert status == 0, text
    assert re.search(r'2x3x\S+ +40 boxes +40 boxes', text)


@only_mmdet3
@pytest.mark.one_stack
def test_ddq_is_refused_with_the_reason(export):
    status, text = export(config=min(zoo.PACKAGED.glob('ddq/ddq-detr-4scale_r50*')))
    assert status == 1
    assert 'runs NMS between its own layers' in text
