"""Test-time augmentation, with views that a reader can check by hand."""

import numpy as np
import pytest
import torch
from bench import zoo
from bench.options import view_merger
from toy import A, B, C, fcos, maps, only_mmdet3

from mmdet_postproc import InputError, OptionError, demo, runtime
from mmdet_postproc.demo import scenes

NMS, SOFT, WBF = dict(type='nms', iou_threshold=0.5), dict(type='soft_nms'), dict(type='wbf')
NEAR = [(A, 0, 0.9, 1), ((0, 0, 10, 9), 0, 0.8, 1)]


def merged(views, tta_cfg=None, kind='PostProcFCOSHead', wrapper='PostProcTTAModel', **test_cfg):
    """The second view is mirrored, in an image 100 wide."""
    head = fcos(kind, **test_cfg)
    outputs, metas = [], []
    for view, rows in enumerate(views):
        if view == 1:
            rows = [((100 - box[2], box[1], 100 - box[0], box[3]), *rest) for box, *rest in rows]
        outputs.append(maps(head, rows))
        metas.append(dict(zoo.meta(100, 100, (1, 1)), flip=view == 1, flip_direction='horizontal'))
    return view_merger(head, wrapper, tta_cfg)(outputs, metas)


def scores(*args, **kwargs):
    return np.round(zoo.unpack(merged(*args, **kwargs)).scores.astype(float), 4).tolist()


def test_by_default_it_equals_stock():
    views = [[*NEAR, (B, 1, 0.5, 0.9)], [(A, 0, 0.7, 1), (B, 1, 0.6, 0.9), (C, 0, 0.4, 1)]]
    tta_cfg = None if zoo.MMDET2 else dict(nms=NMS, max_per_img=100)
    ours = zoo.unpack(merged(views, tta_cfg))
    assert ours.boxes.tolist() == [list(A), list(B), list(C)]
    assert zoo.mismatch(ours, zoo.unpack(merged(views, tta_cfg, 'FCOSHead', 'DetTTAModel'))) is None


@pytest.mark.parametrize('cfg', [dict(tta_cfg=dict(nms=WBF)), dict(nms=WBF)])
def test_wbf_puts_agreement_first(cfg):
    seen = [(A, 0, 0.8, 1), (A, 0, 0.1, 1)]
    assert scores([seen, seen, [*seen, (B, 0, 0.85, 1)]], **cfg) == [0.8, 0.2833]


@pytest.mark.parametrize('tta_cfg', [None, dict(nms=NMS), dict(nms=SOFT), dict(nms=WBF)])
def test_caps_and_thresholds_hold_on_the_merged_result(tta_cfg):
    views = [[(A, 0, 0.9, 1), (C, 1, 0.2, 1)], [(B, 0, 0.8, 1)]]
    assert len(scores(views, tta_cfg)) == 3
    assert len(scores(views, tta_cfg, postproc=dict(max_per_class=1))) == 2
    assert len(scores(views, tta_cfg, postproc=dict(conf_thr=0.3))) == 2
    assert len(scores(views, tta_cfg, max_per_img=1)) == 1


def test_conf_thr_tests_the_merged_score():
    views = [[(A, 0, 0.9, 1)], [(A, 0, 0.3, 1)]]
    assert scores(views, dict(nms=WBF), postproc=dict(conf_thr=0.5)) == [0.6]
    assert scores(views, dict(nms=WBF, postproc=dict(conf_thr=0.7))) == []


@pytest.mark.parametrize('tta_cfg', [None, dict(nms=SOFT)])
def test_soft_nms_decays_once(tta_cfg):
    assert scores([NEAR, NEAR], tta_cfg, nms=SOFT) == [0.9, 0.08]


@pytest.mark.parametrize('tta_cfg', [None, dict(nms=NMS), dict(nms=WBF)])
def test_consensus_counts_once_and_within_each_view(tta_cfg):
    assert scores([NEAR, NEAR], tta_cfg, postproc=dict(consensus=1)) == [0.278]


def test_classes_that_suppress_each_other_do_so_across_views():
    views = [[(A, 0, 0.9, 1)], [(A, 1, 0.8, 1)]]
    assert scores(views, dict(nms=NMS), nms=dict(NMS, class_agnostic=True)) == [0.9]
    assert scores(views, dict(nms=NMS), postproc=dict(class_groups=[[0, 1]])) == [0.9]


@pytest.mark.parametrize('tta_cfg', [None, dict(nms=NMS), dict(nms=WBF)])
def test_boxes_are_corrected_once_and_never_mirrored(tta_cfg):
    views = [[((70, 10, 98, 20), 0, score, 1)] for score in (0.8, 0.9)]
    found = merged(views, tta_cfg, postproc=dict(box_correction=(-0.25, 0, 0.5, 0.1)))
    np.testing.assert_allclose(zoo.unpack(found).boxes, [(63, 10, 100, 21)], atol=1e-4)


def test_views_without_detections():
    assert scores([[(A, 0, 0.01, 1)]] * 2, dict(nms=WBF)) == []


def test_bad_options_are_errors():
    with pytest.raises(OptionError, match=r"tta_cfg.max_per_image=1.*'max_per_img'"):
        merged([NEAR], dict(max_per_image=1))


@only_mmdet3
def test_extra_fields_survive():
    views = [[(A, 0, 0.9, 1)], [(C, 0, 0.01, 1), (B, 0, 0.95, 1)]]
    assert merged(views, postproc=dict(extra_fields=['prior_inds'])).prior_inds.tolist() == [1, 0]


@only_mmdet3
@pytest.mark.parametrize('key, value', [('max_per_class', 7), ('box_correction', (0.1, 0, 0, 0))])
def test_the_stock_wrapper_never_loses_an_option(key, value):
    with pytest.raises(OptionError, match=f'would lose {key}.*PostProcTTAModel'):
        merged([NEAR], dict(nms=NMS), wrapper='DetTTAModel', postproc={key: value})


@only_mmdet3
def test_the_views_of_a_stock_head_can_be_merged_but_not_decayed_twice():
    for tta_cfg in (None, dict(nms=WBF)):
        assert scores([NEAR, NEAR[1:]], tta_cfg, 'FCOSHead') == [0.85]
    with pytest.raises(OptionError, match='again'):
        merged([NEAR], dict(nms=SOFT), 'FCOSHead', nms=SOFT)


def toy_model(**postproc):
    config = runtime.to_plugin(runtime.load_config(demo.CONFIGS / 'mmdet3.py'))
    config.model.test_cfg.postproc = postproc
    return config, runtime.build_detector(config, demo.CHECKPOINT)


def views(steps, flip='horizontal', keys=('ori_shape', 'img_shape', 'scale_factor', 'flip')):
    """A generated scene as a batch of its flipped and its plain view, and its objects."""
    from mmcv.transforms import Compose
    from mmengine.dataset import pseudo_collate

    scene = scenes.generate(np.random.default_rng(0), 200, 150)
    flips = [dict(type='RandomFlip', prob=prob, direction=flip) for prob in (1.0, 0.0)]
    transforms = dict(
        flip=flips,
        resize=[dict(type='Resize', scale=(240, 180), keep_ratio=True)],
        pad=[dict(type='Pad', size=(320, 256))],
        pack=[dict(type='PackDetInputs', meta_keys=keys)],
    )
    steps = [transforms[step] for step in f'{steps} pack'.split()]
    given = dict(img=scene.image, ori_shape=(150, 200), img_shape=(150, 200))
    return pseudo_collate([Compose([dict(type='TestTimeAug', transforms=steps)])(given)]), scene


def tta(module, **tta_cfg):
    wrapper = dict(type='PostProcTTAModel', tta_cfg=tta_cfg)
    return zoo.REGISTRY.build(wrapper, default_args=dict(module=module)).eval()


@only_mmdet3
@torch.no_grad()
@pytest.mark.parametrize('flip', ['horizontal', 'vertical', 'diagonal'])
@pytest.mark.parametrize('steps', ['resize pad flip', 'resize flip pad', 'flip resize pad'])
@pytest.mark.parametrize('keys', [('flip', 'flip_direction'), ()])
def test_flipped_views_land_on_the_objects(steps, flip, keys):
    from mmdet.structures.bbox import bbox_overlaps

    _, detector = toy_model(conf_thr=0.3)
    data, scene = views(steps, flip, ('ori_shape', 'img_shape', 'scale_factor', *keys))
    flipped_only = {name: parts[:1] for name, parts in data.items()}
    boxes = tta(detector).test_step(flipped_only)[0].pred_instances.bboxes
    nearest = bbox_overlaps(boxes, torch.from_numpy(scene.boxes)).amax(1)
    assert len(boxes) >= 3
    assert nearest.median() > 0.7


@only_mmdet3
@torch.no_grad()
@pytest.mark.parametrize(
    'lost, message',
    [
        (['homography_matrix'], 'does not record the order'),
        (['homography_matrix', 'flip'], 'was flipped'),
    ],
)
def test_a_view_without_flip_metadata_is_refused(lost, message):
    _, detector = toy_model()
    data, _ = views('resize pad flip')
    for key in lost:
        data['data_samples'][0][0].pop(key)
    with pytest.raises(InputError, match=message):
        tta(detector).test_step(data)


@only_mmdet3
def test_other_pipelines_pack_only_the_keys_that_they_name():
    from mmcv.transforms import Compose, TestTimeAug
    from mmdet.datasets.transforms import PackDetInputs

    class PackAll(PackDetInputs):
        """As mmyolo's."""

        def transform(self, results):
            assert set(self.meta_keys) <= set(results)
            return super().transform(results)

    given = dict(img=np.zeros((8, 8, 3), np.uint8), ori_shape=(8, 8))
    pack = PackAll(meta_keys=['ori_shape'])
    assert pack.meta_keys == ['ori_shape']
    assert len(TestTimeAug([[pack]])(given)['data_samples']) == 1
    for steps in ([pack], [dict(type='RandomFlip', prob=1.0), pack]):
        assert Compose(steps)(dict(given))['data_samples'].metainfo == dict(ori_shape=(8, 8))


@only_mmdet3
@torch.no_grad()
@pytest.mark.parametrize('predict_on', ['teacher', 'student'])
def test_the_head_is_found_in_a_semi_supervised_model(predict_on):
    config, detector = toy_model(max_per_class=2)
    semi = dict(type='SemiBaseDetector', detector=config.model, semi_train_cfg={})
    semi.update(semi_test_cfg=dict(predict_on=predict_on))
    model = zoo.REGISTRY.build(
        zoo.ConfigDict(semi, data_preprocessor=config.model.data_preprocessor)
    )
    getattr(model, predict_on).load_state_dict(detector.state_dict())
    ours, plain = (
        tta(module, nms=NMS).test_step(views('resize flip pad')[0])[0].pred_instances
        for module in (model, detector)
    )
    assert ours.labels.bincount().max() == 2
    assert torch.equal(ours.bboxes, plain.bboxes)
    with pytest.raises(OptionError, match='would lose max_per_class'):
        zoo.REGISTRY.build(dict(type='DetTTAModel'), default_args=dict(module=model))
