"""Options are checked when the model is built, and are never silently ignored."""

import pytest
from bench import zoo
from toy import METAS, A, fcos, only_mmdet2, only_mmdet3, scene, scores

from mmdet_postproc import OptionError
from mmdet_postproc.heads.processor import PostProcessor


def test_bad_options_fail_at_build():
    with pytest.raises(OptionError, match=r"score_treshold=0.5.*did you mean 'score_thr'"):
        fcos(score_treshold=0.5)


@pytest.mark.parametrize('name', zoo.HEADS)
def test_a_fusion_needs_a_factor_at_build(name):
    with_factor = ('ATSS', 'Auto', 'Box', 'Cond', 'DDOD', 'FCOS', 'LAD', 'NAS', 'PAA', 'SABL')
    cfg = dict(postproc=dict(fusion='sqrt'))
    if name.startswith((*with_factor, 'YOLOV3', 'YOLOX')):
        assert PostProcessor(zoo.build_twin(name, cfg)).options().stages.fusion.name == 'sqrt'
    else:
        with pytest.raises(OptionError, match='needs a score factor'):
            zoo.build_twin(name, cfg)


@pytest.mark.parametrize('name', zoo.HEADS)
def test_postproc_on_a_stock_head_names_the_twin(name):
    with pytest.raises(OptionError, match=f"'PostProc{name}'"):
        zoo.build(name, test_cfg=dict(postproc=dict(max_per_class=1)))


def test_postproc_added_later_to_a_stock_head_is_rejected():
    head = fcos('FCOSHead')
    head.test_cfg.postproc = dict(max_per_class=1)
    with pytest.raises(OptionError, match="'PostProcFCOSHead'"):
        scores([(A, 0, 0.9, 1)], head)


@pytest.mark.parametrize('name', zoo.HEADS)
def test_postproc_passed_to_a_stock_hook_is_rejected(name):
    head = zoo.build(name)
    cfg = zoo.ConfigDict(head.test_cfg, postproc=dict(max_per_class=1))
    with pytest.raises(OptionError, match=f"'PostProc{name}'"):
        zoo.predict(head, scene(head), METAS, cfg=cfg)


@pytest.mark.parametrize(
    'pattern, key, message',
    [
        ('centernet/centernet_r*18_*140e_coco.py', None, 'peaks of a heat map'),
        ('detr/detr_r50_*150e_coco.py', None, "'PostProcDETRHead'"),
        ('faster_rcnn/faster?rcnn_r50_fpn_1x_coco.py', 'rpn', "'PostProcRPNHead'"),
        ('faster_rcnn/faster?rcnn_r50_fpn_1x_coco.py', 'rcnn', "'PostProcStandardRoIHead'"),
        ('faster_rcnn/faster?rcnn_r50_fpn_1x_coco.py', None, 'takes it in test_cfg.rcnn'),
    ],
)
def test_postproc_on_a_stock_model_says_what_to_do(pattern, key, message):
    model = zoo.Config.fromfile(str(min(zoo.PACKAGED.glob(pattern)))).model
    (model.test_cfg[key] if key else model.test_cfg).postproc = dict(max_per_class=1)
    with pytest.raises(OptionError, match=message):
        zoo.REGISTRY.build(model)


def test_the_stock_teacher_of_lad_may_share_the_config():
    model = zoo.model_config('LADHead')
    model.test_cfg.postproc, model.teacher_ckpt = dict(max_per_class=1), None
    model.teacher_backbone.depth = 50
    with pytest.raises(OptionError, match="'PostProcLADHead'"):
        zoo.REGISTRY.build(model)
    model.bbox_head.type = 'PostProcLADHead'
    assert type(zoo.REGISTRY.build(model).teacher_model.bbox_head).__name__ == 'LADHead'


@only_mmdet3
def test_a_mask_head_that_follows_the_boxes_may_share_the_config():
    model = zoo.model_config('CondInstBboxHead')
    model.test_cfg.postproc = dict(max_per_class=1)
    with pytest.raises(OptionError, match="'PostProcCondInstBboxHead'"):
        zoo.REGISTRY.build(model)
    model.bbox_head.type = 'PostProcCondInstBboxHead'
    assert PostProcessor(zoo.REGISTRY.build(model).bbox_head).options().given_keys == {
        'max_per_class'
    }


@only_mmdet2
def test_extra_fields_need_mmdet3():
    with pytest.raises(OptionError, match='needs mmdet 3'):
        fcos(postproc=dict(extra_fields=['levels']))


@pytest.mark.parametrize(
    'key',
    [
        *('kp_score_thr', 'score_thr_3d', 'score_threshold_3d', 'score_thr2', 'mask_nms'),
        *('nms_pre_kp', 'nms_post', 'max_bbox_size', 'max_kp_per_img', 'max_per_img_3d', 'snms'),
    ],
)
def test_a_key_for_other_code_is_not_taken_for_a_typo(key):
    assert scores([(A, 0, 0.9, 1)], **{key: 0.95}) == [0.9]
