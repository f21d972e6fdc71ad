"""Which image and category each detection of a results file belongs to, and what is refused."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from made_up import federate, lvis_ap

from mmdet_postproc import InputError
from mmdet_postproc.cli import main
from mmdet_postproc.tuning import Plan, apply, tune_results
from mmdet_postproc.tuning.search.folds import Folds

pytestmark = pytest.mark.one_stack
QUICK = Plan(nms_iou=[0.9], conf_thr=[0.3], refine='grid', folds=2)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def annotations(seed=0, name='{:06}.jpg', ids=(1, 2, 3), objects=5, images=20):
    """The files' names count the other way round from the ids."""
    rng = np.random.default_rng(seed)
    places = [(image, int(rng.choice(ids))) for image in range(images) for _ in range(objects)]
    return dict(
        images=[dict(id=n, file_name=name.format(images - 1 - n)) for n in range(images)],
        categories=[dict(id=each, name=f'class {each}') for each in ids],
        annotations=[
            dict(image_id=image, category_id=each, bbox=[*rng.uniform(0, 500, 2), 90, 80])
            for image, each in places
        ],
    )


def perfect(truth, **keys):
    """Each of ``keys`` makes a value from the annotation and its image's file name."""
    names = {image['id']: image.get('file_name') for image in truth['images']}
    return [
        dict(entry, score=0.9, **{k: f(entry, names[entry['image_id']]) for k, f in keys.items()})
        for entry in truth['annotations']
    ]


def write(name, content):
    Path(name).write_text(json.dumps(content))
    return name


def tuned(found, truth, **options):
    files = write('found.json', found), write('truth.json', truth)
    return tune_results(*files, 'work', QUICK, progress=False, **options)


def ensemble_map(found, truth, capsys, *args):
    files = write('found.json', found), '--ann', write('truth.json', truth)
    assert main(['ensemble', *files, '--out', 'fused.json', *args]) == 0
    return float(re.search(r'found.json +[\d,]+ +(\S+)', capsys.readouterr().out)[1])


def stem(_, name):
    return Path(name).stem


def number(_, name):
    return int(Path(name).stem)


@pytest.mark.parametrize(
    'name, keys',
    [
        ('{:06}.jpg', dict(image_id=number, file_name=lambda _, name: name)),  # Ultralytics'
        ('val/{}.jpg', dict(image_id=number, file_name=lambda _, name: name[4:])),
        (
            '{}.jpg',
            dict(image_id=lambda *_: 0, file_name=lambda _, name: f'C:\\Data\\{name.upper()}'),
        ),
        ('{}.jpg', dict(image_id=number, file_name=lambda _, name: name[:-3] + 'png')),
        ('clip{}/0.jpg', dict(image_id=number, file_name=lambda _, name: f'/data/{name}')),
        ('BloodImage_{:05}.jpg', dict(image_id=stem)),
        ('v1.{}.rf.jpg', dict(image_id=stem)),
        ('a/{}.jpg', dict(image_id=lambda _, name: name[2:])),
        ('0001{:03}.jpg', dict(image_id=number)),  # stems that are no ids
        ('0.jpg', dict(file_name=lambda _, name: name)),  # only the id tells them apart
        ('{}.jpg', dict(file_name=lambda entry, _: f'renamed_{entry["image_id"]}.jpg')),
    ],
)
def test_detections_find_their_images(name, keys, capsys):
    truth = annotations(name=name)
    found = perfect(truth, **keys)
    assert tuned(found, truth).before.mean_ap == pytest.approx(1)
    assert ensemble_map(found, truth, capsys) == 1
    written = json.loads(Path('fused.json').read_text())
    assert [entry['image_id'] for entry in written] == [e['image_id'] for e in truth['annotations']]


def test_a_coco_dict_names_its_images_in_its_own_list():
    truth = annotations()
    images = [dict(image, id=number(None, image['file_name'])) for image in truth['images']]
    found = dict(truth, images=images, annotations=perfect(truth, image_id=number))
    assert tuned(found, truth).before.mean_ap == pytest.approx(1)


def test_files_with_different_ids_are_fused_by_name():
    """The first file lacks an image, whose id in the second is that of another in the first."""
    truth = annotations()
    named = dict(file_name=lambda _, name: name)
    first, second = perfect(truth, **named)[5:], perfect(truth, image_id=number, **named)
    assert (
        main(['ensemble', write('a.json', first), write('b.json', second), '--out', 'c.json']) == 0
    )
    fused = json.loads(Path('c.json').read_text())
    assert [entry['score'] for entry in fused] == [0.9] * 95 + [0.45] * 5
    assert len({entry['image_id'] for entry in fused}) == 20


def test_apply_keeps_images_apart_that_only_their_names_tell_apart():
    truth = annotations()
    tuned(perfect(truth), truth)
    record = json.loads(Path('work/results.json').read_text())
    write('work/results.json', dict(record, test_cfg=dict(nms=dict(type='nms', iou_threshold=0.5))))
    found = [dict(perfect(truth)[0], file_name=name) for name in ('a/0.jpg', 'b/0.jpg')]
    apply('work', write('new.json', found), 'out.json')
    assert json.loads(Path('out.json').read_text()) == found


@pytest.mark.parametrize(
    'name, keys, message',
    [
        ('{}.jpg', dict(file_name=lambda _, n: n.replace('7', 'x')), "is named '1?x.jpg'"),
        ('clip{}/a.jpg', dict(image_id=stem), 'give each detection a file_name with its folder'),
        ('a{}.jpg', dict(image_id=lambda _, name: f'b{name}'), 'is not in truth.json'),
    ],
)
def test_an_image_that_cannot_be_told_is_refused(name, keys, message):
    truth = annotations(name=name)
    with pytest.raises(InputError, match=message):
        tuned(perfect(truth, **keys), truth)


def test_ids_that_are_stems_and_also_other_images_ids_need_the_option():
    truth = annotations()
    found = perfect(truth, image_id=number)
    with pytest.raises(InputError, match='Give --match-by-stem'):
        tuned(found, truth)
    assert tuned(found, truth, match_by_stem=True).before.mean_ap == pytest.approx(1)


@pytest.mark.parametrize('objects', [1, 5, 60])
def test_results_of_another_split_are_refused(objects):
    """Among 60 objects an image, many a box matches by chance."""
    val, test = (annotations(seed, objects=objects) for seed in (0, 1))
    with pytest.raises(InputError, match='different images, such as two splits'):
        tuned(perfect(test), val)


def test_bccd_splits_are_told_apart(assets):
    val, test = (
        json.loads((assets / f'bccd/annotations/{s}.json').read_text()) for s in ('val', 'test')
    )
    for split in (val, test):
        from_zero = {image['id']: index for index, image in enumerate(split['images'])}
        split['images'] = [dict(id=index) for index in from_zero.values()]
        for entry in split['annotations']:
            entry['image_id'] = from_zero[entry['image_id']]
    with pytest.raises(InputError, match='two splits'):
        tuned(perfect(test), val)


@pytest.mark.parametrize(
    'ids, own, rule',
    [
        ((1, 2, 3), {1: None, 2: 1, 3: 2}, '0-based'),
        ((1, 2, 3), {1: 0, 2: 1, 3: 2}, '0-based'),
        ((1, 2, 5, 9), {1: 1, 2: 2, 5: 3, 9: 4}, '1-based'),  # as COCO's 80 classes in 90 ids
        ((0, 1, 2), {0: 1, 1: 2, 2: 3}, '1-based'),
    ],
)
def test_categories_that_are_numbered_otherwise_name_their_option(ids, own, rule):
    truth = annotations(ids=ids)
    found = perfect(truth, category_id=lambda entry, _: own[entry['category_id']])
    found = [entry for entry in found if entry['category_id'] is not None]
    with pytest.raises(InputError, match=f'Give --category-map {rule} '):
        tuned(found, truth)
    result = tuned(found, truth, category_map=rule, missing_images='empty')
    assert result.before.counts[:, :2].sum(0).tolist() == [len(found), 0]
    apply('work', 'found.json', 'out.json')
    written = {entry['category_id'] for entry in json.loads(Path('out.json').read_text())}
    assert written == {each for each in ids if own[each] is not None}


def test_any_categories_can_be_mapped():
    truth = annotations()
    found = perfect(truth, category_id=lambda entry, _: {1: 3, 2: 'b', 3: 70}[entry['category_id']])
    with pytest.raises(InputError, match='category ids differ: give --category-map OLD=NEW'):
        tuned(found, truth)
    assert tuned(found, truth, category_map='3=1, b=class 2,70=3').before.mean_ap == pytest.approx(
        1
    )


@pytest.mark.parametrize('vans', [1, 2, 4])
@pytest.mark.parametrize('same_layout', [False, True])
def test_a_class_that_is_always_mistaken_is_tuned_with_a_poor_score(vans, same_layout):
    truth = annotations(images=10)
    for index, entry in enumerate(truth['annotations']):
        entry['category_id'] = 2 if index % 5 < vans else 1
        entry['bbox'] = truth['annotations'][index % 5 if same_layout else index]['bbox']
    result = tuned(perfect(truth, category_id=lambda e, _: {1: 1, 2: 3}[e['category_id']]), truth)
    assert result.after.counts[:, 0].tolist() == [50 - 10 * vans, 0, 0]
    assert any('--category-map 3=2' in note for note in result.notes)


def test_a_weak_detector_is_tuned():
    truth = annotations()
    found = [*perfect(truth)[::5], *perfect(annotations(1, objects=4))]
    assert 0 < tuned(found, truth).before.mean_ap < 0.3


def test_images_without_detections_are_missed_or_skipped():
    truth = annotations()
    few, half = perfect(truth)[10:], perfect(truth)[50:]
    assert tuned(few, truth).before.counts[:, 3].sum() == 100
    with pytest.raises(InputError, match='in 10 of the 20 images.*--missing-images skip'):
        tuned(half, truth)
    assert tuned(half, truth, missing_images='empty').before.mean_ap < 0.6
    assert tuned(half, truth, missing_images='skip').before.mean_ap == pytest.approx(1)


def test_duplicate_images_share_a_fold():
    truth = annotations(images=40)
    for entry, copy in zip(truth['annotations'][:100], truth['annotations'][100:]):
        copy.update(bbox=entry['bbox'], category_id=entry['category_id'])
    folds = Folds(tuned(perfect(truth), truth).trials, 5, 0).of_image.tolist()
    assert folds[:20] == folds[20:]


def test_federated_labels_excuse_what_they_do_not_cover(capsys):
    truth = annotations(ids=range(1, 9))
    found = perfect(truth)
    federate(truth, np.random.default_rng(0))
    result = tuned(found, truth)
    assert (result.before.mean_ap, result.chosen.held_out_pooled['precision']) == pytest.approx(
        (1, 1)
    )
    assert ensemble_map(found, truth, capsys) == 1


def test_federated_map_equals_lvis_api(capsys):
    """One image has more than the 300 detections that count, and over 100 of a class."""
    truth, rng = annotations(ids=range(1, 9)), np.random.default_rng(1)
    found = perfect(truth) + perfect(annotations(1, ids=range(1, 9)))
    found += perfect(annotations(2, ids=(1, 2), objects=400, images=1))
    for entry in found:
        box = np.round(4 * (entry['bbox'] + rng.normal(0, 4, 4))) / 4  # exact in float32
        entry.update(bbox=box.tolist(), score=rng.random())
    federate(truth, rng)
    ours = tuned(found, truth).before.mean_ap
    assert ours == pytest.approx(lvis_ap('truth.json', found))
    assert ensemble_map(found, truth, capsys) == round(ours, 4)


def test_apply_refuses_boxes_in_another_format():
    def corners(entry, _):
        x, y, width, height = entry['bbox']
        return [x, y, x + width, y + height]

    truth = annotations()
    plain, other = (
        write('plain.json', perfect(truth)),
        write('xyxy.json', perfect(truth, bbox=corners)),
    )
    tuned(perfect(truth), truth)
    with pytest.raises(InputError, match='look like x1, y1, x2, y2'):
        apply('work', other, 'out.json')
    assert main(['apply', 'work', other, '--out', 'out.json', '--box-format', 'xyxy']) == 0
    written = json.loads(Path('out.json').read_text())
    np.testing.assert_allclose([entry['bbox'][2:] for entry in written], [[90, 80]] * 100)

    tuned(perfect(truth, bbox=corners), truth, box_format='xyxy')
    assert apply('work', other, 'out.json').written == 100
    with pytest.raises(InputError, match='negative size'):
        apply('work', plain, 'out.json')


@pytest.mark.parametrize('out', ['work/tuned.py', 'work/report.html', 'truth.json', 'model.pth'])
def test_apply_overwrites_nothing_that_tuning_read_or_wrote(out):
    tuned(perfect(annotations()), annotations())
    Path('model.pth').write_bytes(b'weights')
    before = Path(out).read_bytes()
    with pytest.raises(InputError, match='would overwrite'):
        apply('work', 'found.json', out)
    assert Path(out).read_bytes() == before


def test_labels_that_cannot_be_used_are_refused_before_any_work():
    truth = annotations()
    Path('labels').mkdir()
    with pytest.raises(InputError, match='labels is a folder.*convert VOC or YOLO'):
        tune_results(write('found.json', perfect(truth)), 'labels', 'work')
    with pytest.raises(InputError, match='labels is a folder. A result file is one JSON list'):
        tune_results('labels', write('truth.json', truth), 'work')
    truth['categories'][0]['name'] = 'a\0b'
    with pytest.raises(InputError, match=r"'a\\x00b' in truth.json has a NUL"):
        tuned(perfect(truth), truth)
