"""The ``check`` command, and with it the ready configs."""

import re
from pathlib import Path

import pytest
from bench import zoo
from toy import SINGLE_HOOK, only_mmdet3

from mmdet_postproc import demo, runtime
from mmdet_postproc.cli import main

CONFIGS = Path(__file__).parent.parent / 'configs' / runtime.NAME
EXPECTED_SETTINGS = {
    'atss_r50': ['PostProcATSSHead', 'iou_threshold=0.6'],
    'cascade_mask_rcnn_r50': ['PostProcCascadeRoIHead', 'score_thr > 0.05'],
    'dino_r50': ['PostProcDINOHead', 'score_thr none', 'nms none', 'max_per_img 300'],
    'faster_rcnn_r50': ['PostProcStandardRoIHead', 'score_thr > 0.05', 'iou_threshold=0.5'],
    'mask_rcnn_r50_lvis': ['PostProcStandardRoIHead', 'score_thr > 0.0001'],
    'fcos_r50': ['PostProcFCOSHead', 'product'],
    'fcos_r50_per_class_topk': ['max_per_class 20'],
    'fcos_r50_soft_nms': ['soft_nms', 'method=gaussian'],
    'fcos_r50_sqrt': ['sqrt', 'threshold_on=cls', 'topk_on=cls'],
    'fcos_r50_sqrt_authors': ['sqrt', 'threshold_on=cls', 'topk_on=fused'],
    'fcos_r50_sqrt_torchvision': ['sqrt', '0.2, threshold_on=fused', 'topk_on=fused'],
    'fcos_r50_tta_wbf': ['PostProcFCOSHead'],
    'retinanet_r50': ['PostProcRetinaHead', 'fusion none'],
}


@pytest.fixture
def check(tmp_path, capsys):
    def run(base, text='', *args):
        config = tmp_path / 'config.py'
        config.write_text(f'_base_ = {str(base)!r}\n{text}')
        status = main(['check', str(config), *args])
        out, err = capsys.readouterr()
        return status, err if status else ' '.join(out.split())

    return run


def packaged(pattern):
    return min(zoo.PACKAGED.glob(pattern))


@pytest.mark.parametrize('config', sorted(CONFIGS.glob('*.py')), ids=lambda path: path.stem)
def test_each_ready_config_runs_as_its_name_says(config, check):
    # Fewer proposals and masks, since the network's time is irrelevant here.
    few = [f'model.test_cfg.{stage}.max_per_img=2' for stage in ('rpn', 'rcnn')]
    few = ['--cfg-options', *few] if 'rcnn' in config.stem else []
    status, output = check(config, '', *few)
    assert status == 0, output
    assert [part for part in EXPECTED_SETTINGS[config.stem] if part not in output] == []


@pytest.mark.parametrize('pattern', ['yolox/yolox_nano*.py', 'ssd/ssd512_coco.py'])
def test_the_lines_for_a_stock_config_make_it_pass(pattern, check):
    status, output = check(packaged(pattern), "custom_imports = dict(imports='json')")
    lines = output.partition('\n\n')[2]
    assert status == 1
    assert "['json', 'mmdet_postproc']" in lines
    options = 'model.test_cfg.max_per_img=7', 'model.test_cfg.postproc.consensus=0.5'
    status, output = check(packaged(pattern), lines, '--cfg-options', *options)
    assert status == 0, output
    assert 'max_per_img 7' in output
    assert 'consensus 0.5' in output


@pytest.mark.parametrize(
    'pattern, twins',
    [
        ('faster_rcnn/faster?rcnn_r50_fpn_1x_coco.py', ['StandardRoIHead', 'RPNHead']),
        ('fast_rcnn/fast?rcnn_r50_fpn_1x_coco.py', ['StandardRoIHead']),
        ('rpn/rpn_r50_fpn_1x_coco.py', ['RPNHead']),
        ('sparse_rcnn/sparse?rcnn_r50_fpn_1x_coco.py', ['SparseRoIHead']),
        ('detr/detr_r50_*150e_coco.py', ['DETRHead']),
    ],
)
def test_the_lines_for_other_kinds_of_detector(pattern, twins, check):
    status, output = check(packaged(pattern))
    assert (status, re.findall("'PostProc(\\w+)'", output)) == (1, twins)
    few = ['--cfg-options', 'model.test_cfg.rpn.max_per_img=2'] if 'RPNHead' in twins else []
    status, output = check(packaged(pattern), output.partition('\n\n')[2], *few)
    assert status == 0, output
    assert f'ran in PostProc{twins[0]}' in output


def test_a_users_head_under_a_stock_name_is_not_sent_to_the_twin(check):
    head_class = type('FCOSHead', (zoo.REGISTRY.get('FCOSHead'),), {'__module__': 'mine'})
    zoo.REGISTRY.register_module('MyFCOS', module=head_class, force=True)
    status, output = check(CONFIGS / 'fcos_r50.py', "model = dict(bbox_head=dict(type='MyFCOS'))")
    assert status == 1
    assert '(FCOSHead, PostProcMixin)' in output


def test_a_twin_without_the_import_fails(check):
    text = "model = dict(bbox_head=dict(type='PostProcYOLOXHead'))"
    status, output = check(packaged('yolox/yolox_nano*.py'), text)
    assert status == 1
    assert 'does not import the plugin' in output


def test_a_refused_head_gets_the_reason(check):
    status, output = check(packaged('centernet/centernet_r*18_*140e_coco.py'))
    assert status == 1
    assert 'heat map' in output


def test_an_override_that_skips_the_plugin_fails(check):
    def skip(self, *args, **kwargs):
        import torch

        if zoo.MMDET2:
            return torch.zeros(0, 5), torch.zeros(0)
        from mmengine.structures import InstanceData

        return InstanceData(bboxes=torch.zeros(0, 4))

    head = type('SkippingHead', (zoo.TWINS['PostProcFCOSHead'],), {SINGLE_HOOK: skip})
    zoo.REGISTRY.register_module(module=head, force=True)
    status, output = check(
        CONFIGS / 'fcos_r50.py', "model = dict(bbox_head=dict(type='SkippingHead'))"
    )
    assert status == 1
    assert f'SkippingHead.{SINGLE_HOOK} skips it' in output


def test_classes_go_by_the_data_sets_names(check):
    text = 'model = dict(test_cfg=dict(postproc=dict(conf_thr={"default": 0.3, "2": 0.5})))'
    text += '\nmodel["test_cfg"]["postproc"].update(box_correction={1: (-0.02, 0, 0, 0.1)})'
    status, output = check(CONFIGS / 'fcos_r50.py', text)
    assert status == 0, output
    assert "classes 'person', 'bicycle'" in output
    assert 'conf_thr 0.3 (car: 0.5)' in output
    assert 'box_correction (0, 0, 0, 0) (bicycle: (-0.02, 0, 0, 0.1))' in output


def test_class_names_in_another_order_fail(check):
    names = runtime.declared_names(runtime.load_config(CONFIGS / 'fcos_r50.py'), 'test')
    text = f'model = dict(test_cfg=dict(postproc=dict(class_names={sorted(names)})))'
    status, output = check(CONFIGS / 'fcos_r50.py', text)
    assert status == 1
    assert "'airplane' is class 0 in class_names" in output
    assert 'class 4 in the data set' in output


@only_mmdet3
@pytest.mark.parametrize(
    'pattern, text',
    [
        (
            'bytetrack/bytetrack_yolox_x_8xb4-80e_crowdhuman-mot17halftrain_test-mot17halfval.py',
            'model = dict(detector=dict(backbone=dict(deepen_factor=0.1), init_cfg=None))\n',
        ),
        (
            'fcos/fcos_r18_fpn_gn-head-center-normbbox-centeronreg-giou_8xb8-amp-lsj-200e_coco.py',
            "model = dict(_delete_=True, type='SemiBaseDetector', detector=_base_.model,\n"
            '    semi_train_cfg=dict(), semi_test_cfg=dict())\n',
        ),
    ],
    ids=['tracker', 'semi-supervised'],
)
def test_a_detector_inside_another_model_is_reached(pattern, text, check, tmp_path):
    base = tmp_path / 'base.py'
    base.write_text(f'_base_ = {str(packaged(pattern))!r}\n{text}')
    status, output = check(base)
    assert status == 1
    assert 'dict(detector=dict(bbox_head=' in output
    status, output = check(base, output.partition('\n\n')[2])
    assert status == 0, output


@only_mmdet3
def test_another_projects_head_under_a_stock_name_is_told_to_add_the_mixin(check):
    from mmengine.registry import MODELS, Registry

    registry = Registry('model', parent=MODELS, scope='otherdet')
    head_class = type('FCOSHead', (zoo.REGISTRY.get('FCOSHead'),), {'__module__': 'otherdet.heads'})
    registry.register_module(module=head_class)
    for text in ("type='FCOSHead', _scope_='otherdet'", "type='otherdet.FCOSHead'"):
        status, output = check(CONFIGS / 'fcos_r50.py', f'model = dict(bbox_head=dict({text}))')
        assert status == 1
        assert '(FCOSHead, PostProcMixin), with FCOSHead from otherdet.heads' in output


@only_mmdet3
def test_the_lines_for_a_pure_python_config_make_it_pass(tmp_path, capsys):
    model = repr(runtime.plain(runtime.load_config(demo.CONFIGS / 'mmdet3.py'))['model'])
    config = tmp_path / 'config.py'
    config.write_text(
        'from mmcv.ops import nms\nfrom mmdet.models import FCOSHead\n'
        'model = ' + model.replace("'FCOSHead'", 'FCOSHead').replace(": 'nms'", ': nms') + '\n'
    )
    assert main(['check', str(config)]) == 1
    config.write_text(config.read_text() + capsys.readouterr().err.partition('\n\n')[2])
    assert main(['check', str(config)]) == 0, capsys.readouterr().err
    assert 'PostProcFCOSHead' in capsys.readouterr().out
