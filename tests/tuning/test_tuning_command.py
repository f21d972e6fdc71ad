"""From a config and a checkpoint to a config that mmdet runs."""

import dataclasses
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import reference
import torch
from made_up import federate, lvis_ap, merit

from mmdet_postproc import InputError, PostProcFCOSHead, demo, runtime
from mmdet_postproc.cli import main
from mmdet_postproc.core.geometry import Geometry
from mmdet_postproc.demo import scenes as toy
from mmdet_postproc.heads.hooks import REGISTRY
from mmdet_postproc.runtime.common import ANY_CLASS, CROWD, DIFFICULT, OBJECT
from mmdet_postproc.stack import MMDET2
from mmdet_postproc.tuning import Plan, Store, Trials, tune
from mmdet_postproc.tuning.literal import literal
from mmdet_postproc.tuning.report.configs import whole_config
from mmdet_postproc.tuning.score.objectives import F1, MeanAP
from mmdet_postproc.tuning.score.trials import changed
from mmdet_postproc.tuning.search.folds import Folds

IMAGES = 69  # three shards, of which the last is short and ends in a short batch
QUICK = Plan(conf_thr=(0.2, 0.4), nms_iou=(0.5, 0.7), folds=2, calibrate=True)
DATASET = 'data.val' if MMDET2 else 'val_dataloader.dataset'


def write_config(path, settings):
    path.write_text(''.join(f'{key} = {literal(value)}\n' for key, value in settings.items()))
    return path


def shards(work_dir):
    return {path.name: path.read_bytes() for path in (work_dir / 'store').iterdir()}


def tune_toy(config, work_dir, checkpoint=demo.CHECKPOINT, **options):
    return tune(config, checkpoint, work_dir, QUICK, progress=False, **options)


def command(config, work_dir, *more):
    return ['tune', str(config), str(demo.CHECKPOINT), '--work-dir', str(work_dir), *more]


@pytest.fixture(scope='module')
def config(tmp_path_factory):
    """The demo's stock detector on images of two sizes, in batches of 2, with a crowd region."""
    folder, rng = tmp_path_factory.mktemp('toy'), np.random.default_rng(0)
    scenes = [toy.generate(rng, 256 if index % 3 else 288, 192) for index in range(IMAGES)]
    path = toy.write_coco(scenes, folder)
    content = json.loads(path.read_text())
    content['annotations'][0].update(iscrowd=1, bbox=[0, 0, 250, 190])
    content['annotations'][-1]['bbox'][2] = 0.5  # the data set drops it, and the metric does not
    path.write_text(json.dumps(content))

    (folder / 'users_module.py').write_text('')
    options = runtime.coco_test_options(path, folder, toy.CLASSES)
    settings = runtime.plain(runtime.load_config(demo.CONFIGS / f'{runtime.NAME}.py', options))
    settings['custom_imports'] = dict(imports='users_module')
    if MMDET2:
        data, loader = settings['data'], dict(samples_per_gpu=2, workers_per_gpu=0)
        data.update(val=data['test'], val_dataloader=loader, test_dataloader=loader)
        settings['runner'] = dict(type='EpochBasedRunner', max_epochs=1)
    else:
        settings['test_dataloader']['batch_size'] = 2
        settings['val_dataloader'] = settings['test_dataloader']
        settings.update(val_evaluator=settings['test_evaluator'], val_cfg=dict(type='ValLoop'))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv('PYTHONPATH', str(folder), prepend=os.pathsep)
        yield write_config(folder / 'config.py', settings)


@pytest.fixture(scope='module')
def first(config, tmp_path_factory):
    work_dir = tmp_path_factory.mktemp('first')
    return work_dir, tune_toy(config, work_dir)


@pytest.fixture
def again(first, tmp_path):
    """A work folder with a finished run in it."""
    return Path(shutil.copytree(first[0], tmp_path / 'again'))


@pytest.fixture
def _only_checks_the_store(monkeypatch):
    """At most one batch from each of three shards is predicted again, in each run."""
    predict = runtime.Split.predict

    def few(self, detector, indices, device):
        assert len(indices) <= 3 * 2
        return predict(self, detector, indices, device)

    monkeypatch.setattr(runtime.Split, 'predict', few)


def real_run(mmdet_test, config, checkpoint, out, *args, **options):
    """The mAP and each image's detections, by class and then by falling score."""
    score = mmdet_test(config, checkpoint, '--out', out, *args, **options)
    found = []
    for entry in pickle.loads(out.read_bytes()):
        if MMDET2:
            labels = np.repeat(np.arange(len(entry)), list(map(len, entry)))
            found.append(np.column_stack((np.concatenate(entry), labels)))
        else:
            own = entry['pred_instances']
            found.append(by_class(*(own[key].numpy() for key in ('bboxes', 'scores', 'labels'))))
    return score, found


def by_class(boxes, scores, labels, rows=None):
    return np.column_stack((boxes, scores, labels))[np.argsort(labels, kind='stable')]


def test_tuned_config_gives_the_tuners_detections_and_score(first, mmdet_test, tmp_path):
    work_dir, result = first
    tuned = work_dir / 'tuned.py'
    assert not result.kept_start
    assert runtime.load_config(tuned).custom_imports.imports == ['users_module', 'mmdet_postproc']
    score, found = real_run(mmdet_test, tuned, demo.CHECKPOINT, tmp_path / 'out.pkl')
    np.testing.assert_equal(
        [by_class(*reference.arrays(d)) for d in result.trials.detections(result.test_cfg)], found
    )
    assert score == pytest.approx(result.after.mean_ap, abs=5.1e-4)
    assert 'calibration' in result.test_cfg['postproc']
    assert (work_dir / 'report.html').read_text('utf-8').count('data:image/jpeg') == 3
    assert result.after.losses['found'] == result.after.counts[:, 0].sum()
    assert sum(result.after.losses.values()) == result.after.counts[:, 3].sum()


@pytest.mark.usefixtures('_only_checks_the_store')
def test_a_later_search_collects_nothing(config, again, capsys):
    before = shards(again)
    changes = ['model.test_cfg.max_per_img=9', 'model.test_cfg.postproc.fusion=sqrt']
    arguments = [
        '--objective',
        'lrp',
        '--nms-iou',
        '.4',
        '.6',
        '.1',
        '--conf-thr',
        '.1',
        '.5',
        '.2',
        '--cfg-options',
        *changes,
    ]
    assert main(command(config, again, *arguments)) == 0
    assert 'LRP error on 69 images' in capsys.readouterr().out
    assert shards(again) == before
    assert len((again / 'grid.csv').read_text().splitlines()) == 1 + 3 * 3
    assert runtime.load_config(again / 'tuned.py').model.test_cfg.max_per_img == 9


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        ({'model.test_cfg.score_thr': 0.1}, 'selection setting'),
        ({'model.test_cfg.nms_pre': 10}, 'selection setting'),
        ({'model.test_cfg.postproc.topk_on': 'fused'}, 'selection setting'),
        ({'model.bbox_head.bbox_coder': dict(type='DistancePointBBoxCoder')}, 'model config'),
        ({'data.val.samples_per_gpu' if MMDET2 else 'val_dataloader.batch_size': 1}, 'data set'),
    ],
)
def test_the_store_serves_no_other_setting(config, again, options, message):
    with pytest.raises(InputError, match=f'collected with another {message}\\.'):
        tune_toy(config, again, cfg_options=options)


def test_the_store_serves_no_other_checkpoint(config, again, tmp_path):
    content = torch.load(demo.CHECKPOINT)
    weights = content.get('state_dict', content)
    weights['bbox_head.conv_cls.bias'] += 0.125
    torch.save(content, tmp_path / 'other.pth')
    with pytest.raises(InputError, match='another checkpoint'):
        tune_toy(config, again, tmp_path / 'other.pth')
    del weights['bbox_head.conv_cls.bias']
    torch.save(content, tmp_path / 'other.pth')
    with pytest.raises(InputError, match="lacks 1 of the detector's parameters"):
        tune_toy(config, again, tmp_path / 'other.pth')


@pytest.mark.parametrize(
    ('name', 'edit'),
    [
        ('annotations.json', lambda old: old.replace(b'"iscrowd": 1', b'"iscrowd": 0')),
        ('5.bmp', lambda old: old[:-9] + bytes(9)),
    ],
)
def test_the_store_serves_no_edited_data(config, again, name, edit):
    path = config.parent / name
    old, status = path.read_bytes(), path.stat()
    try:
        path.write_bytes(edit(old))
        with pytest.raises(InputError, match='another data set'):
            tune_toy(config, again)
    finally:
        path.write_bytes(old)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_a_broken_off_run_resumes(config, first, again):
    (again / 'store' / '000002.npz').rename(again / 'store' / '.half.partial')
    written = (again / 'store' / '000000.npz').stat().st_mtime_ns
    assert tune_toy(config, again).test_cfg == first[1].test_cfg
    assert shards(again) == shards(first[0])
    assert (again / 'store' / '000000.npz').stat().st_mtime_ns == written


def copy_of_the_data(config, folder):
    """The options that point the config at it, from inside the folder."""
    shutil.copytree(config.parent, folder / 'data', copy_function=shutil.copyfile)
    images = 'img_prefix' if MMDET2 else 'data_prefix.img'
    return {f'{DATASET}.ann_file': 'data/annotations.json', f'{DATASET}.{images}': 'data'}


@pytest.mark.usefixtures('_only_checks_the_store')
def test_the_store_serves_moved_data_and_other_folders(config, first, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    moved = copy_of_the_data(config, tmp_path)
    assert tune_toy(config, 'a', cfg_options=moved, store=first[0]).test_cfg == first[1].test_cfg
    assert tune_toy('a/tuned.py', 'b').before.mean_ap == first[1].after.mean_ap
    assert not list(tmp_path.glob('*/store'))
    with pytest.raises(InputError, match='another selection setting'):
        tune_toy(config, 'c', cfg_options={'model.test_cfg.nms_pre': 9}, store=first[0])


@pytest.mark.usefixtures('_only_checks_the_store')
def test_a_store_that_release_0_1_0_collected_is_reused(config, first, tmp_path, monkeypatch):
    """That release gave these digests, and knew a data set by its files' paths and times."""
    monkeypatch.chdir(tmp_path)
    options = copy_of_the_data(config, tmp_path)
    for path in (tmp_path / 'data').iterdir():
        os.utime(path, (1e9, 1e9))
    digests = json.loads((Path(__file__).parent / 'digests_v1.json').read_text())[runtime.NAME]
    own = first[1].trials.store
    manifest = own.manifest._replace(source={**own.manifest.source, **digests})
    old = Store.prepare(tmp_path / 'store', manifest)
    for number, shard in enumerate(own):
        old.write(number, list(shard.images()))
    assert tune_toy(config, tmp_path, cfg_options=options).test_cfg == first[1].test_cfg


def test_a_store_that_will_not_fit_is_refused_before_it_is_written(config, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=3_010_000)
    monkeypatch.setattr(shutil, 'disk_usage', lambda _: usage)
    with pytest.raises(InputError, match=r'store has no room: 3\.0 MB are free'):
        tune_toy(config, tmp_path)
    assert not list(tmp_path.glob('store/*.npz'))


def edited_annotations(config, folder, edit):
    content = json.loads((config.parent / 'annotations.json').read_text())
    edit(content)
    (folder / 'edited.json').write_text(json.dumps(content))
    return {f'{DATASET}.ann_file': str(folder / 'edited.json')}


@pytest.mark.parametrize(
    ('edit', 'message'),
    [
        (lambda file: file['categories'].reverse(), 'their order differs'),
        (lambda file: file['categories'].pop(1), "no category is named 'red square'"),
        (lambda file: file['categories'][-1].update(name='typo'), 'no category is named'),
    ],
)
def test_categories_that_mmdet_would_misnumber_are_refused(config, tmp_path, edit, message):
    with pytest.raises(InputError, match=f"'red circle'.*{message}"):
        tune_toy(config, tmp_path, cfg_options=edited_annotations(config, tmp_path, edit))


def test_numbers_written_as_text_are_the_same_data_set(config, first, tmp_path):
    def edit(file):
        for entry in file['annotations']:
            entry.update({key: str(entry[key]) for key in ('iscrowd', 'category_id')})

    options = edited_annotations(config, tmp_path, edit)
    result = tune_toy(config, tmp_path, cfg_options=options, store=first[0])
    assert result.test_cfg == first[1].test_cfg


def test_names_come_from_the_config_and_must_agree(config, again, tmp_path):
    own = {'model.test_cfg.postproc.max_per_class': {'red square': 1}}
    result = tune_toy(config, again, cfg_options={**own, 'tta_model.type': 'DetTTAModel'})
    assert result.before.max_per_class[:3] == [None, 1, None]
    assert "'red square'" in (again / 'tuned.py').read_text().partition('test_cfg=')[2]
    assert any('without test-time augmentation' in note for note in result.notes)
    assert runtime.load_config(again / 'tuned.py').tta_model.type == 'PostProcTTAModel'

    backwards = toy.CLASSES[::-1]
    with pytest.raises(InputError, match='is class 0 in class_names'):
        tune_toy(config, again, cfg_options={'model.test_cfg.postproc.class_names': backwards})
    torch.save({**torch.load(demo.CHECKPOINT), 'meta': dict(CLASSES=backwards)}, tmp_path / 'b.pth')
    with pytest.raises(InputError, match=r'is class 0 in the data set.* in the checkpoint'):
        tune_toy(config, again, tmp_path / 'b.pth')


def test_the_evaluators_options_are_followed(config, first, again):
    key = 'evaluation' if MMDET2 else 'val_evaluator'
    result = tune_toy(config, again, cfg_options={f'{key}.iou_thrs': [0.5]})
    assert result.before.mean_ap == pytest.approx(first[1].before.ap50)


def test_a_damaged_shard_is_named_and_can_be_made_anew(config, first, again, capsys):
    path = again / 'store' / '000001.npz'
    path.write_bytes(path.read_bytes()[:-50])
    assert main(command(config, again)) == 1
    assert f'damaged at {path}' in capsys.readouterr().err
    path.unlink()
    tune_toy(config, again)
    assert shards(again) == shards(first[0])


def test_a_run_that_stored_nothing_does_not_bind_the_folder(config, first, tmp_path):
    prefix = {f'{DATASET}.img_prefix' if MMDET2 else f'{DATASET}.data_prefix.img': 'absent'}
    with pytest.raises(InputError, match=r'cannot predict.*absent'):
        tune_toy(config, tmp_path, cfg_options=prefix)
    tune_toy(config, tmp_path)
    assert shards(tmp_path) == shards(first[0])


def test_two_ranks_give_the_store_of_one(config, first, tmp_path):
    launch = ['-m', 'torch.distributed.run', '--standalone', '--nproc_per_node', '2']
    arguments = ['-m', 'mmdet_postproc', *command(config, tmp_path, '--launcher', 'pytorch')]
    # The number of threads may change the order of a convolution's sums.
    environment = dict(os.environ, OMP_NUM_THREADS=str(torch.get_num_threads()))
    done = subprocess.run(
        [sys.executable, *launch, *arguments], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.count('F1 on 69 images') == 1
    assert shards(tmp_path) == shards(first[0])


def test_its_own_inputs_are_not_overwritten(again, tmp_path):
    tuned = again / 'tuned.py'
    child, before = write_config(tmp_path / 'child.py', dict(_base_=tuned)), tuned.read_bytes()
    for config in (tuned, child):
        with pytest.raises(InputError, match='would be overwritten'):
            tune_toy(config, again)
    assert tuned.read_bytes() == before


def test_the_test_split_is_used_only_when_told(config, first, again, tmp_path):
    options = {'data.val' if MMDET2 else 'val_dataloader': None}
    with pytest.raises(InputError, match='no val split'):
        tune_toy(config, tmp_path, cfg_options=options)
    assert tune_toy(config, again, cfg_options=options, split='test').test_cfg == first[1].test_cfg


@pytest.mark.parametrize(
    ('options', 'stage'),
    [({'model.test_cfg.score_thr': 0.7}, 'score_thr'), ({'model.test_cfg.nms_pre': 3}, 'nms_pre')],
)
def test_counts_what_the_selection_loses(config, first, tmp_path, options, stage):
    def out_of_reach(trials):
        """By brute force over the stored candidates."""
        count = 0
        for shard in trials.store:
            owners = np.repeat(np.arange(len(shard.candidates)), np.diff(shard.truth_starts))
            for owner, (x, y, w, h), label, kind in zip(owners, *shard.truth):
                found = shard.candidates[owner]
                low, high = np.hsplit(found.boxes[found.labels == label].astype(float), 2)
                shared = (high.clip(None, (x + w, y + h)) - low.clip((x, y))).clip(0).prod(1)
                ious = shared / ((high - low).prod(1) + w * h - shared)
                count += kind == OBJECT and not (ious >= 0.5).any()
        return count

    result = tune_toy(config, tmp_path, cfg_options=options)
    lost, usual = result.before.losses, first[1].before.losses
    assert lost['no_box'] + lost['score_thr'] + lost['nms_pre'] == out_of_reach(result.trials)
    assert lost[stage] - usual[stage] >= out_of_reach(result.trials) - out_of_reach(first[1].trials)
    assert lost[stage] > 10


def test_voc_with_difficult_objects(config, tmp_path):
    root, coco = tmp_path / 'VOC2007', json.loads((config.parent / 'annotations.json').read_text())
    for folder in ('Annotations', 'JPEGImages'):
        (root / folder).mkdir(parents=True)
    objects = [entry for entry in coco['annotations'] if 0 < entry['image_id'] < 7]
    for image in coco['images'][1:7]:
        shutil.copy(config.parent / image['file_name'], root / f'JPEGImages/{image["id"]}.jpg')
        xml = '<size><width>{width}</width><height>{height}</height></size>'.format(**image)
        for entry in (entry for entry in objects if entry['image_id'] == image['id']):
            x, y, w, h = entry['bbox']
            sides = dict(xmin=x + 1, ymin=y + 1, xmax=x + w + 1, ymax=y + h + 1)
            box = ''.join(f'<{key}>{value}</{key}>' for key, value in sides.items())
            xml += f'<object><name>{toy.CLASSES[entry["category_id"]]}</name>'
            xml += f'<difficult>{int(entry is objects[0])}</difficult>'
            xml += f'<bndbox>{box}</bndbox></object>'
        (root / f'Annotations/{image["id"]}.xml').write_text(f'<annotation>{xml}</annotation>')
    (root / 'val.txt').write_text('\n'.join('123456'))
    own = dict(img_prefix=str(root)) if MMDET2 else dict(data_prefix=dict(sub_data_root=str(root)))
    options = {DATASET: dict(own, type='VOCDataset', ann_file=str(root / 'val.txt'))}

    result = tune_toy(config, tmp_path, cfg_options=options)
    (shard,) = Store(tmp_path / 'store')
    assert sorted(shard.truth.boxes.tolist()) == sorted(entry['bbox'] for entry in objects)
    assert shard.truth.boxes[shard.truth.kinds == DIFFICULT].tolist() == [objects[0]['bbox']]
    assert result.best.fitted > 0.6
    assert any('VOCDataset.evaluate' in note for note in result.notes) == MMDET2


def test_a_custom_data_set_twice_over_with_an_ignore_region(config, tmp_path):
    box, region = [10, 20, 50, 70], [100, 100, 180, 150]
    part = runtime.plain(runtime.load_config(config))
    if MMDET2:
        known = dict(bboxes=[box], labels=[1], bboxes_ignore=[region])
        content = [dict(filename=f'{i}.bmp', width=256, height=192, ann=known) for i in (1, 2, 4)]
        part = dict(part['data']['val'], type='CustomDataset')
    else:
        known = [dict(bbox=b, bbox_label=1, ignore_flag=b is region) for b in (box, region)]
        entries = [dict(img_path=f'{i}.bmp', instances=known) for i in (1, 2, 4)]
        content = dict(metainfo={}, data_list=entries)
        part = dict(part['val_dataloader']['dataset'], type='BaseDetDataset')
        part['data_prefix'] = dict(img_path=str(config.parent))
    (tmp_path / 'own.json').write_text(json.dumps(content))
    part['ann_file'] = str(tmp_path / 'own.json')
    joined = [part, part] if MMDET2 else dict(type='ConcatDataset', datasets=[part, part])
    settings = runtime.plain(runtime.load_config(config))
    section, key = DATASET.split('.')
    settings[section][key] = joined

    tune_toy(write_config(tmp_path / 'own.py', settings), tmp_path)
    (shard,) = Store(tmp_path / 'store')
    assert shard.truth.boxes.tolist() == [[10, 20, 40, 50], [100, 100, 80, 50]] * 6
    assert shard.truth.kinds.tolist() == [OBJECT, CROWD] * 6
    assert shard.truth.labels.tolist() == [1, ANY_CLASS if MMDET2 else 1] * 6


@REGISTRY.register_module()
class EditedHead(PostProcFCOSHead):
    shift = 0.0

    def postproc_decode(self, picks):
        return super().postproc_decode(picks) + self.shift


def test_a_store_from_before_an_edit_of_the_code_is_noticed(config, tmp_path, monkeypatch):
    def tuned(work_dir, source=config, **more):
        own = {'model.bbox_head.type': 'EditedHead'}
        return tune_toy(source, tmp_path / work_dir, cfg_options=own, **more)

    before = tuned('a')
    monkeypatch.setattr(EditedHead, 'shift', 0.01)  # as on another device
    assert tuned('a').test_cfg == before.test_cfg
    monkeypatch.setattr(EditedHead, 'shift', 1.0)
    for work_dir, more in (('a', {}), ('b', dict(store=tmp_path / 'a'))):
        with pytest.raises(InputError, match='no longer predicts the candidates'):
            tuned(work_dir, **more)
    assert tuned('c', tmp_path / 'a' / 'tuned.py').before.mean_ap != before.after.mean_ap
    (tmp_path / 'a' / 'store' / '000002.npz').unlink()
    with pytest.raises(InputError, match='no longer predicts the candidates'):
        tuned('a')


def test_a_store_that_counted_padding_into_its_sizes_gets_the_true_ones(config, first, again):
    own = first[1].trials.store
    padded = Store(again / 'store')
    for number, shard in enumerate(own):
        square = 288, 288
        images = [
            i._replace(candidates=i.candidates.with_geometry(Geometry(square)))
            for i in shard.images()
        ]
        padded.write(number, images)
    store = tune_toy(config, again).trials.store
    sizes = [list(found.geometry.original_size) for shard in store for found in shard.candidates]
    assert sizes == [[256 if index % 3 else 288, 192] for index in range(IMAGES)]


@pytest.mark.parametrize('how', ['RepeatDataset', 'copied files'])
def test_copies_of_an_image_share_a_fold(config, tmp_path, how):
    settings, (section, key) = runtime.plain(runtime.load_config(config)), DATASET.split('.')
    if how == 'RepeatDataset':
        settings[section][key] = dict(type='RepeatDataset', times=2, dataset=settings[section][key])
        source, options = write_config(tmp_path / 'twice.py', settings), {}
    else:

        def edit(file):
            for image in file['images'][:]:
                copy = shutil.copy(config.parent / image['file_name'], tmp_path)
                file['images'].append(dict(image, id=image['id'] + 100, file_name=copy))
            for entry in file['annotations'][:]:
                own = dict(id=entry['id'] + 10_000, image_id=entry['image_id'] + 100)
                file['annotations'].append({**entry, **own})

        source, options = config, edited_annotations(config, tmp_path, edit)
    result = tune_toy(source, tmp_path / 'work', cfg_options=options)
    folds = Folds(result.trials, 5, 0)
    for by_image in (folds.of_image, next(folds.resamples())):
        assert by_image[:IMAGES].tolist() == by_image[IMAGES:].tolist()
    assert any('69 images are copies' in note for note in result.notes)


@pytest.mark.parametrize('objective', ['f1', 'map'])
def test_the_printed_lines_give_the_tuned_configs(config, again, capsys, objective):
    before = {'model.test_cfg.postproc': dict(conf_thr=0.9, voting='score', voting_iou=0.7)}
    base = write_config(again / 'own.py', runtime.plain(runtime.load_config(config, before)))
    arguments = '--objective', objective, '--nms-iou', '.5', '.5', '.1', '--folds', '2'
    assert main(command(base, again, *arguments)) == 0
    printed = capsys.readouterr().out
    assert 'fitted  ' not in printed
    blocks = re.findall(r'(?ms)^# .*?(?=\n\n)', printed)
    names = ['tuned.py', 'operating_point.py'][: 1 + (objective == 'map')]
    assert len(blocks) == len(names)
    for block, name in zip(blocks, names):
        pasted = again / f'pasted_{name}'
        pasted.write_text(f'_base_ = {str(base)!r}\n{block}\n')
        ours, written = (runtime.plain(runtime.load_config(p)) for p in (pasted, again / name))
        assert ours == written
        base = pasted


def test_a_class_name_that_no_file_can_hold_is_refused_before_any_work(config, tmp_path):
    names = ('red\0circle', *toy.CLASSES[1:])
    options = edited_annotations(
        config, tmp_path, lambda f: f['categories'][0].update(name=names[0])
    )
    options[f'{DATASET}.classes' if MMDET2 else f'{DATASET}.metainfo.classes'] = names
    with pytest.raises(InputError, match='has a NUL'):
        tune_toy(config, tmp_path, cfg_options=options)
    assert not (tmp_path / 'store').exists()


def test_federated_labels_through_the_lvis_data_set(config, first, tmp_path):
    def edit(file):
        file['annotations'] = file['annotations'][1:-1]  # the crowd, and the box that mmdet drops
        for image in file['images']:
            image['coco_url'] = f'http://images.cocodataset.org/{image.pop("file_name")}'
        federate(file, np.random.default_rng(0))

    options = {**edited_annotations(config, tmp_path, edit), f'{DATASET}.type': 'LVISV1Dataset'}
    result = tune_toy(config, tmp_path, cfg_options=options)
    found = [
        dict(image_id=image, category_id=label, bbox=[x, y, x2 - x, y2 - y], score=score)
        for image, own in enumerate(result.trials.detections(result.trials.start))
        for (x, y, x2, y2), score, label in zip(
            own.boxes.tolist(), own.scores.tolist(), own.labels.tolist()
        )
    ]
    assert result.before.mean_ap == pytest.approx(lvis_ap(tmp_path / 'edited.json', found))
    assert any('federated' in note for note in result.notes)


@REGISTRY.register_module()
class RescoringHead(PostProcFCOSHead):
    def _bbox_post_process(self, *args, **kwargs):
        result = super()._bbox_post_process(*args, **kwargs)
        (result[0][:, 4] if MMDET2 else result.scores).mul_(0.5)
        return result


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        ('--cfg-options model.bbox_head.type=RescoringHead', 'changes the detections'),
        ('--cfg-options model.bbox_head.type=CenterNetHead', 'peaks of a heat map'),
        ('--cfg-options model.bbox_head.type=NoSuchHead', 'not registered'),
        ('--cfg-options model.bbox_head=0', 'no model.bbox_head'),
        ('--cfg-options model.bbox_head.num_classes=77', 'size mismatch'),
        ('--cfg-options model.test_cfg.postproc.fusion=sqr', "did you mean 'sqrt'"),
        (f'--cfg-options {DATASET}.ann_file=absent.json', 'cannot read the val split'),
        ('--conf-thr 0 1 1e-9', 'at most 101 values'),
        ('--objective map --conf-thr 0 1 0.1', 'does not use it'),
        ('--launcher pytorch', 'needs torchrun'),
    ],
)
def test_a_mistake_is_one_line(config, tmp_path, capsys, arguments, message):
    assert main(command(config, tmp_path, *arguments.split())) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / 'tuned.py').exists()


@pytest.mark.skipif(MMDET2, reason='mmdet 2 has no pure-Python configs')
def test_a_pure_python_config(config, first, tmp_path):
    text = config.read_text().replace("'FCOSHead'", 'FCOSHead').replace("type='nms'", 'type=nms')
    imports = 'from mmcv.ops import nms\nfrom mmdet.models import FCOSHead\n'
    (tmp_path / 'pure.py').write_text(imports + text)
    assert tune_toy(tmp_path / 'pure.py', tmp_path).test_cfg == first[1].test_cfg
    tuned = runtime.build_detector(runtime.load_config(tmp_path / 'tuned.py'))
    assert type(tuned.bbox_head) is PostProcFCOSHead


def test_the_manuals_example(config, again, monkeypatch):
    page = (Path(__file__).parents[2] / 'docs' / 'tuning.md').read_text(encoding='utf-8')
    (example,) = re.findall(r'```python\n(.*?)```', page, re.DOTALL)
    names = dict(config=config, checkpoint=demo.CHECKPOINT, work_dir=again)
    exec(example, names)
    assert isinstance(names['result'].trials, Trials)
    assert len(names['detections']) == IMAGES


@pytest.mark.one_stack
@pytest.mark.parametrize('model, gain', [('atss', 0.01), ('faster_rcnn', 0.017)])
def test_bccd_gains_on_the_test_split_and_hides_no_boxes(
    model, gain, assets, tmp_path, monkeypatch
):
    monkeypatch.chdir(assets)
    files = f'configs/{runtime.NAME}/{model}_r18_bccd.py', f'weights/{model}_r18_bccd.pth'
    result = tune(*files, tmp_path / 'val', Plan('map'), progress=False)
    assert result.trials.images == 87
    assert result.test_cfg['nms']['min_score'] > 1e-6
    assert result.after.mean_ap >= result.best.fitted - 0.00051
    if model == 'faster_rcnn':
        assert 'fusion' not in result.test_cfg['postproc']
        assert "type='PostProcRPNHead'" in (tmp_path / 'val' / 'tuned.py').read_text()
    test = tune(*files, tmp_path / 'test', QUICK, split='test', progress=False).trials
    settings = test.start, result.test_cfg
    assert np.diff([merit(test, MeanAP(), each) for each in settings]) > gain
    assert np.diff([merit(test, F1(), changed(each, conf_thr=0.3)) for each in settings]) >= 0


def test_a_head_that_selects_by_fused_score(assets, tmp_path, monkeypatch):
    monkeypatch.chdir(assets)
    config, checkpoint = f'configs/{runtime.NAME}/yolox_nano_coco.py', 'weights/yolox_nano_coco.pth'
    result = tune(config, checkpoint, tmp_path, QUICK, progress=False)
    setting = changed(result.test_cfg, dict(type='wbf'), consensus=0.5, max_candidates=200)
    setting = changed(setting, box_correction=(-0.1, -0.1, 0.2, 0.2))
    settings = runtime.plain(runtime.load_config(tmp_path / 'tuned.py'))
    (tmp_path / 'other.py').write_text(whole_config(settings, ('model', 'test_cfg'), setting))
    other = runtime.load_config(tmp_path / 'other.py')
    real = runtime.run_test(other, runtime.build_detector(other, checkpoint))
    ours = map(reference.arrays, result.trials.detections(setting))
    theirs = real.detections
    np.testing.assert_equal(*([by_class(*each) for each in side] for side in (ours, theirs)))
    expected = merit(result.trials, MeanAP(), setting)
    assert real.metrics['bbox_mAP'] == pytest.approx(expected, abs=5.1e-4)


def test_kept_and_merged_classes_are_tuned_on_a_store_of_their_own(
    config, first, mmdet_test, tmp_path
):
    plan = dataclasses.replace(QUICK, keep_classes=[toy.CLASSES[1]], merge_classes={1: [2]})
    with pytest.raises(InputError, match='selection setting'):
        tune(config, demo.CHECKPOINT, tmp_path, plan, store=first[0], progress=False)
    result = tune(config, demo.CHECKPOINT, tmp_path, plan, progress=False)
    objects = first[1].trials.objects()
    assert result.trials.objects().tolist() == [0, objects[1] + objects[2], *[0] * 46]
    assert result.before.losses['no_box'] <= first[1].before.losses['no_box']
    _, found = real_run(mmdet_test, tmp_path / 'tuned.py', demo.CHECKPOINT, tmp_path / 'out.pkl')
    np.testing.assert_equal(
        [by_class(*reference.arrays(d)) for d in result.trials.detections(result.test_cfg)], found
    )
    assert set(np.concatenate(found)[:, 5]) == {1}
