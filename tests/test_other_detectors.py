"""Whole two-stage, query and mask detectors, small and untrained, through what users call."""

import json

import numpy as np
import pytest
import reference
import torch
from bench import row_heads, zoo
from toy import assert_same, only_mmdet3

from mmdet_postproc import InputError, OptionError, demo, runtime
from mmdet_postproc.demo import scenes
from mmdet_postproc.tuning import Plan, refinement, tune
from mmdet_postproc.tuning.literal import literal
from mmdet_postproc.tuning.score.trials import changed

pytestmark = pytest.mark.filterwarnings('ignore')
MASK_RCNN = 'StandardRoIHead, masks'
PLAN = Plan(conf_thr=(0.2, 0.4), nms_iou=(0.5,), folds=2)
_SMALLER = dict(
    num_classes=len(scenes.CLASSES), depth=18, num_convs=1, fc_out_channels=64, init_cfg=None
)


def shrunk(part):
    if isinstance(part, (list, tuple)):
        return type(part)(map(shrunk, part))
    if not isinstance(part, dict):
        return part
    return {key: _SMALLER[key] if key in _SMALLER else shrunk(value) for key, value in part.items()}


def small_model(name):
    model = zoo.model_config(name) if name in zoo.HEADS else row_heads.model_config(name)
    model = zoo.ConfigDict(shrunk(model))
    if name == 'DETRHead':
        (model.bbox_head if zoo.MMDET2 else model.neck).in_channels = 512 if zoo.MMDET2 else [512]
    else:
        model.neck.in_channels = [64, 128, 256, 512]
    if 'rcnn' in model.test_cfg:
        model.test_cfg.rcnn.update(
            max_per_img=5, **{} if name == 'SparseRoIHead' else dict(score_thr=0)
        )
        if model.test_cfg.rpn:
            model.test_cfg.rpn.max_per_img = 8
    elif 'nms_pre' in model.test_cfg:
        model.test_cfg.update(nms_pre=10, max_per_img=5)
    return model.to_dict()


@pytest.fixture(scope='module')
def make_config(tmp_path_factory):
    """A function from a head's name to a stock config on four images, and its checkpoint."""
    folder, rng = tmp_path_factory.mktemp('data'), np.random.default_rng(0)
    annotations = scenes.write_coco([scenes.generate(rng, 160, 128) for _ in range(4)], folder)
    options = runtime.coco_test_options(annotations, folder, scenes.CLASSES)
    usual = runtime.plain(runtime.load_config(demo.CONFIGS / f'{runtime.NAME}.py', options))
    if zoo.MMDET2:
        augment = usual['data']['test']['pipeline'][1]
        augment.pop('scale_factor', None)
        augment['img_scale'] = (128, 96)
    else:
        steps = usual['test_dataloader']['dataset']['pipeline']
        steps[1:-1] = [dict(type='Resize', scale=(128, 96), keep_ratio=False)]

    def make(name):
        path, settings = folder / f'{len(list(folder.iterdir()))}.py', dict(usual)
        settings['model'] = small_model(name)
        path.write_text(''.join(f'{key} = {literal(value)}\n' for key, value in settings.items()))
        torch.manual_seed(0)
        detector = runtime.build_detector(runtime.load_config(path))
        if name == 'SparseRoIHead':
            detector.rpn_head.init_weights()
        torch.save(
            dict(
                state_dict=detector.state_dict(),
                meta=dict(dataset_meta=dict(classes=scenes.CLASSES)),
            ),
            path.with_suffix('.pth'),
        )
        return path, path.with_suffix('.pth')

    return make


@pytest.mark.parametrize(
    'name',
    [MASK_RCNN, 'SparseRoIHead', 'DETRHead', pytest.param('CondInstBboxHead', marks=only_mmdet3)],
)
def test_tune_takes_a_stock_config_and_writes_one_that_gives_its_detections(
    name, make_config, tmp_path
):
    config, checkpoint = make_config(name)
    place = 'model.test_cfg.rcnn' if 'RoI' in name else 'model.test_cfg'
    overrides = {f'{place}.postproc.box_correction': (-0.2, -0.2, 0.3, 0.3)}
    result = tune(
        config, checkpoint, tmp_path, PLAN, split='test', cfg_options=overrides, progress=False
    )
    stock = changed(result.trials.start, box_correction=None)
    assert any('scores boxes' in note for note in result.notes) == ('Inst' in name or ',' in name)
    assert_gives_the_tuners_detections(result.trials, stock, config, checkpoint)
    tuned = tmp_path / 'tuned.py'
    assert_gives_the_tuners_detections(result.trials, result.test_cfg, tuned, checkpoint)


def real_detections(config, checkpoint, options=None):
    loaded = runtime.load_config(config, options)
    batches = runtime.Split(loaded, 'test').predict(
        runtime.build_detector(loaded, checkpoint), range(4), torch.device('cpu')
    )
    return [zoo.Result(*found) for batch in batches for found in batch]


def assert_gives_the_tuners_detections(trials, setting, *run):
    ours = [zoo.Result(*reference.arrays(found)) for found in trials.detections(setting)]
    assert_same(ours, real_detections(*run))


def labelled_as_found(config, checkpoint, folder):
    """Options under which the truth is what the untrained detector finds, less every other box."""
    content = json.loads((config.parent / 'annotations.json').read_text())
    content['annotations'] = []
    for image, found in zip(content['images'], real_detections(config, checkpoint)):
        for box, label in zip(found.boxes[::2].tolist(), found.labels[::2]):
            size = [box[2] - box[0], box[3] - box[1]]
            annotation = dict(image_id=image['id'], category_id=content['categories'][label]['id'])
            annotation.update(id=len(content['annotations']) + 1, area=size[0] * size[1], iscrowd=0)
            content['annotations'].append(dict(annotation, bbox=[*box[:2], *size]))
    (folder / 'found.json').write_text(json.dumps(content))
    return runtime.coco_test_options(folder / 'found.json', config.parent, scenes.CLASSES)


@pytest.mark.parametrize('name', ['GridRoIHead', 'MaskScoringRoIHead'])
def test_tune_follows_a_head_that_changes_its_detections_afterwards(name, make_config, tmp_path):
    config, checkpoint = make_config(name)
    options = labelled_as_found(config, checkpoint, tmp_path)

    def tuned(plan, **overrides):
        more = {f'model.test_cfg.rcnn.postproc.{key}': value for key, value in overrides.items()}
        keys = dict(split='test', cfg_options={**options, **more}, progress=False)
        return tune(config, checkpoint, tmp_path / 'work', plan, **keys)

    result = tuned(Plan('map', nms_iou=[0.5], folds=2))
    trials, written = result.trials, runtime.load_config(tmp_path / 'work' / 'tuned.py')
    real = runtime.run_test(written, runtime.build_detector(written, checkpoint))
    assert real.metrics['bbox_mAP'] == pytest.approx(result.after.mean_ap, abs=5.1e-4)
    assert result.chosen.fitted == pytest.approx(result.after.mean_ap)
    assert result.before.mean_ap > 0.1

    other = changed(trials.start, dict(type='soft_nms', min_score=0), max_per_class=2)
    overrides = {'model.test_cfg.rcnn': dict(other, _delete_=True)}
    assert_gives_the_tuners_detections(trials, other, written.filename, checkpoint, overrides)
    assert trials.is_rescored == (name == 'MaskScoringRoIHead' and not zoo.MMDET2)
    if trials.is_rescored:
        assert result.calibration is None
        with pytest.raises(OptionError, match='multiplies each score'):
            tuned(Plan(calibrate=True, folds=2))
    if trials.has_later_layers:
        with pytest.raises(InputError, match='cannot follow voting'):
            tuned(PLAN, voting='paa')


@pytest.mark.one_stack
def test_too_many_candidates_for_the_later_layers_are_refused(make_config, tmp_path, monkeypatch):
    monkeypatch.setattr(refinement, 'MAX_CANDIDATES', 3)
    with pytest.raises(InputError, match='at most 3: raise score_thr'):
        tune(*make_config('GridRoIHead'), tmp_path, PLAN, split='test', progress=False)


@only_mmdet3
@torch.no_grad()
@pytest.mark.parametrize('name', [MASK_RCNN, 'DETRHead'])
def test_views_and_the_inferencer_keep_the_options(name, make_config, tmp_path):
    from mmcv.transforms import Compose
    from mmdet.apis import DetInferencer
    from mmengine.dataset import pseudo_collate

    stock, checkpoint = make_config(name)
    config = runtime.to_plugin(runtime.load_config(stock))
    options = dict(max_per_class=1, extra_fields=['class_scores', 'prior_inds'])
    config.merge_from_dict({'.'.join((*runtime.head_site(config).test_cfg, 'postproc')): options})
    image = scenes.generate(np.random.default_rng(0), 128, 96).image
    config.dump(str(tmp_path / 'twin.py'))
    inferencer = DetInferencer(
        str(tmp_path / 'twin.py'),
        str(checkpoint),
        device='cpu',
        palette='random',
        show_progress=False,
    )
    (found,) = inferencer(image)['predictions']
    assert 0 < len(found['labels']) == len(set(found['labels'])) == len(found['class_scores'])

    flips = [dict(type='RandomFlip', prob=prob) for prob in (0.0, 1.0)]
    steps = [[dict(type='Resize', scale_factor=1.0)], flips, [dict(type='PackDetInputs')]]
    views = Compose([dict(type='TestTimeAug', transforms=steps)])
    data = pseudo_collate([views(dict(img=image, ori_shape=(96, 128), img_shape=(96, 128)))])
    wrapper = dict(type='PostProcTTAModel', tta_cfg=None)
    model = zoo.REGISTRY.build(wrapper, default_args=dict(module=inferencer.model))
    merged = model.test_step(data)[0].pred_instances
    assert 0 < len(merged) == len(merged.labels.unique()) == len(merged.prior_inds)
    if name == MASK_RCNN:
        inferencer.model.roi_head.mask_head.conv_logits.bias.fill_(9)  # a mask fills its box
        flipped = model.test_step({key: views_of_key[1:] for key, views_of_key in data.items()})[
            0
        ].pred_instances
        for mask, box in zip(flipped.masks, flipped.bboxes):
            columns = mask.any(0).nonzero()
            assert abs(columns.min() - box[0]) < 2
            assert abs(columns.max() - box[2]) < 2
