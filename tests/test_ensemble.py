"""The ``ensemble`` command."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from bench.scenes import clustered_boxes
from hypothesis import given, settings
from hypothesis import strategies as st

from mmdet_postproc import ops
from mmdet_postproc.cli import main
from mmdet_postproc.coco_files import entries
from mmdet_postproc.ensemble import fit

pytestmark = pytest.mark.one_stack


def detection(image=1, category=90, bbox=(100, 120, 30, 40), score=0.8):
    return dict(image_id=image, category_id=category, bbox=list(bbox), score=score)


COMMAND = Path(sys.executable).with_name('mmdet-postproc')
FIRST = [detection(), detection(2, 7, score=0.6)]
SECOND = [detection(bbox=(103, 120, 30, 40), score=0.4)]
FUSED = [detection(bbox=(101, 120, 30, 40), score=0.6), detection(2, 7, score=0.3)]
TRUTH = dict(
    images=[dict(id=1), dict(id=2)],
    categories=[dict(id=7, name='cat'), dict(id=90)],
    annotations=[
        dict(image_id=1, category_id=90, bbox=[101, 120, 30, 40], iscrowd='0'),
        dict(image_id=2, category_id='7', bbox=[100, 120, 30, 40]),
    ],
)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content):
    with open(name, 'wb') as file:
        file.write(content if isinstance(content, bytes) else json.dumps(content).encode())
    return name


def ensemble(contents, *args):
    """The output, or None if the command failed."""
    names = [write(f'{i}.json', content) for i, content in enumerate(contents)]
    if main(['ensemble', *names, '--out', 'out/fused.json', *args]):
        return None
    with open('out/fused.json') as file:
        return json.load(file)


@pytest.mark.parametrize(
    'first',
    [
        FIRST,
        json.dumps(FIRST, indent=2).replace('\n', '\r\n').encode('utf-8-sig'),
        json.dumps(FIRST).encode('utf-16'),
        '\r\n'.join(map(json.dumps, FIRST)).encode('utf-16'),
        ''.join(f'{json.dumps([entry])}\n\n' for entry in FIRST).encode(),
        dict(TRUTH, annotations=FIRST),
        [dict(FIRST[0], image_id='000000000001', category_id='90'), FIRST[1]],
        [dict(e, score=str(e['score']), bbox=list(map(str, e['bbox']))) for e in FIRST],
        [dict(entry, image_id=float(entry['image_id'])) for entry in FIRST],
        [*FIRST, detection(score=float('nan')), detection(bbox=(0, 0, float('inf'), 1))],
    ],
)
def test_files_as_people_have_them(first):
    assert ensemble([first, SECOND]) == FUSED


def test_string_ids_stay_strings_and_empty_files_count():
    named = [detection('a "b"\\é.jpg')]
    assert ensemble([named, []]) == [dict(named[0], score=0.4)]
    assert ensemble([[], []]) == []


def test_other_keys_stay_with_the_best_box():
    first = [dict(FIRST[0], segmentation=[[0, 1]], name='é'), FIRST[1]]
    fused = ensemble([[dict(SECOND[0], segmentation=[[2, 3]])], first])
    assert fused == [dict(FUSED[0], segmentation=[[0, 1]], name='é'), FUSED[1]]


def test_a_key_that_the_best_box_lacks_comes_from_its_cluster():
    second = [dict(SECOND[0], keypoints=[1, 2, 2], name='weaker')]
    fused = ensemble([[dict(FIRST[0], name='best'), FIRST[1]], second])
    assert fused == [dict(FUSED[0], keypoints=[1, 2, 2], name='best'), FUSED[1]]


def test_a_category_may_go_by_its_name():
    first = [FIRST[0], dict(FIRST[1], category_id='cat')]
    assert ensemble([first, SECOND], '--ann', write('gt.json', TRUTH)) == FUSED


def scene_truth(images=40):
    """Five objects of three classes in each image, well apart."""
    rng = np.random.default_rng(0)
    objects = [
        dict(image_id=image, category_id=1 + place % 3, bbox=[100 * place + 70, 60, *size.tolist()])
        for image in range(images)
        for place, size in enumerate(rng.uniform(40, 60, (5, 2)))
    ]
    return dict(
        images=[dict(id=image) for image in range(images)],
        categories=[dict(id=category) for category in (1, 2, 3)],
        annotations=objects,
    )


def detector(seed, error=2.0, power=1.0):
    """It finds each object of ``scene_truth``, and a weaker duplicate as Soft-NMS leaves one."""
    rng, found = np.random.default_rng(seed), []
    for entry in scene_truth()['annotations']:
        for spread, score in ((error, rng.uniform(0.4, 1)), (2 * error, rng.uniform(0, 0.2))):
            box = (entry['bbox'] + rng.normal(0, spread, 4)).tolist()
            found.append(dict(entry, bbox=box, score=score**power))
    return sorted(found, key=lambda entry: (entry['image_id'], -entry['score']))


def printed_map(capsys):
    """The mAP of each file and of the result, and all that was printed."""
    text = capsys.readouterr().out
    return [float(x) for x in re.findall(r'(?m)^\S+\.json +[\d,]+ +(\d\.\d{4})', text)], text


@pytest.mark.parametrize('args', ['', '--weights 1 3 2', '--iou-thr 0.3'])
def test_a_file_with_copies_of_itself_is_unchanged(args):
    flat = [detection(39, 1, box, 1e-9) for box in ((5, 5, 0, 9), (0, 0, 0, 0))]
    original = [dict(entry, segmentation=[[1, 2]]) for entry in (*detector(0), *flat, flat[1])]
    assert ensemble([original] * 3, *args.split()) == original


def test_the_default_beats_its_inputs(capsys):
    ensemble([detector(0), detector(1)], '--ann', write('gt.json', scene_truth()))
    *inputs, fused = printed_map(capsys)[0]
    assert fused > max(inputs) + 0.03


def changed(entries, key, change):
    return [{**entry, key: change(entry[key])} for entry in entries]


@pytest.mark.parametrize('against', ['a file', 'the labels'])
@pytest.mark.parametrize(
    'key, change, cause',
    [
        ('category_id', lambda old: old - 1, r'Give --category-map (\+1|0-based) '),
        ('category_id', lambda old: str(old - 1), r'Give --category-map (\+1|0-based) '),
        ('category_id', lambda old: old + 1, 'Give --category-map -1 '),
        ('category_id', {1: 1, 2: 3, 3: 2}.get, 'Give --category-map (2=3,3=2|3=2,2=3) '),
        ('image_id', lambda old: old + 100, 'no image in common|is not in gt.json'),
        ('bbox', lambda box: [x / 640 for x in box], 'of 1.json are normalised.*in pixels'),
        ('bbox', lambda b: [*b[:2], b[0] + b[2], b[1] + b[3]], 'Give --box-format xyxy '),
        ('bbox', lambda b: [b[0] + b[2] / 2, b[1] + b[3] / 2, *b[2:]], 'Give --box-format cxcywh '),
    ],
)
def test_files_that_cannot_belong_together(key, change, cause, against, capsys):
    """The option that an error names gives the result of a clean file."""
    labels = ['--ann', write('gt.json', scene_truth())] if against == 'the labels' else []
    files = [detector(0), changed(detector(1), key, change)]
    assert ensemble(files, *labels) is None
    error = capsys.readouterr().err
    assert re.search(cause, error)
    assert not os.path.exists('out')
    for option, value in re.findall(r'Give (--category-map|--box-format) (\S+) for', error):
        usual = 'same' if option == '--category-map' else 'xywh'
        mended = ensemble(files, *labels, option, usual, value)
        clean = ensemble([detector(0), detector(1)], *labels)
        assert [entry['category_id'] for entry in mended] == [e['category_id'] for e in clean]
        np.testing.assert_allclose(*([e['bbox'] for e in f] for f in (mended, clean)), atol=1e-3)


def test_a_class_that_one_model_always_mistakes_is_fused_and_reported(capsys):
    assert ensemble([detector(0), changed(detector(1), 'category_id', {1: 1, 2: 2, 3: 90}.get)])
    assert 'give --category-map 90=3' in capsys.readouterr().out


def test_models_that_find_different_objects_are_fused(capsys):
    left, right = ([e for e in detector(0) if (e['bbox'][0] > 320) == side] for side in (0, 1))
    assert len(ensemble([left, right])) == len(detector(0))
    assert '1.json does not match 0.json' in capsys.readouterr().out


def test_a_file_may_lack_categories():
    from_zero = [changed(detector(seed), 'category_id', lambda old: old - 1) for seed in (0, 1)]
    files = [[e for e in file if e['category_id'] != c] for file, c in zip(from_zero, (2, 0))]
    assert {entry['category_id'] for entry in ensemble(files)} == {0, 1, 2}


@pytest.mark.parametrize('missing', [1, 4, 5, 10, 11, 20, 39])
def test_a_missing_image_has_one_meaning_and_a_large_gap_asks_for_it(missing, capsys):
    whole = [detection(image, score=0.9) for image in range(40)]

    def last_score(*args):
        fused = ensemble([whole, whole[:-missing]], *args)
        return fused and fused[-1]['score']

    assert last_score() == (0.45 if missing <= 10 else None)
    assert '--missing-images skip' in ''.join(capsys.readouterr())
    assert last_score('--missing-images', 'empty') == 0.45
    assert last_score('--missing-images', 'skip') == 0.9


@pytest.mark.parametrize(
    'args', ['--conf-type avg', '--conf-type avg --iou-thr 0.3', '--method nms']
)
def test_a_fit_is_never_below_the_best_file(args, capsys):
    """Fusing the good file with nothing would merge its boxes with their weak duplicates."""
    files, labels = [detector(0, 2), detector(1, 7)], ('--ann', write('gt.json', scene_truth()))
    fitted = ensemble(files, *labels, *args.split(), '--save-fit', 'fit.json')
    (best, _, result), text = printed_map(capsys)
    assert result >= best
    assert ('the best file alone.' in text) == (fitted == files[0])
    assert ensemble(files, *args.split(), '--load-fit', 'fit.json') == fitted


def test_a_stored_fit_of_version_1_gives_the_best_file_as_it_is():
    own = dict(calibration=[], score_deciles=[0.5] * 9)
    files = [dict(own, name=f'{index}.json', weight=1.0 - index) for index in (0, 1)]
    options = dict(type='wbf', conf_type='avg', skip_box_thr=0.0)
    write('fit.json', dict(version=1, options=options, files=files))
    fused = ensemble([detector(0), detector(1)], '--conf-type', 'avg', '--load-fit', 'fit.json')
    assert fused == detector(0)


def test_a_fit_holds_up_and_serves_files_without_labels(capsys):
    """The weak model is also the surer of itself."""
    labelled, new = ([detector(seed, 1, 3), detector(seed + 1, 3, 0.2)] for seed in (0, 2))
    labels = '--ann', write('gt.json', scene_truth())
    fitted = ensemble(labelled, *labels, '--save-fit', 'fits/fit.json')
    plain_gain, fitted_gain = map(float, re.findall(r'  ([+-]\S+)  \(', printed_map(capsys)[1]))
    assert plain_gain < -0.05 < 0 <= fitted_gain
    assert ensemble(labelled, '--load-fit', 'fits/fit.json') == fitted

    ensemble(new, *labels)
    (best, _, plain), text = printed_map(capsys)
    assert 'below the best input' in text
    ensemble(new, *labels, '--load-fit', 'fits/fit.json')
    assert plain < best <= printed_map(capsys)[0][-1]

    for files, args, cause in [
        (new[:1], [], 'is for 2 files'),
        (new, ['--method', 'nms'], 'was fitted with'),
        (new, ['--out', 'fits/fit.json'], 'would overwrite'),
    ]:
        assert ensemble(files, '--load-fit', 'fits/fit.json', *args) is None
        assert cause in capsys.readouterr().err
    for names in (['1.json', '0.json'], [write('a.json', new[1]), write('b.json', new[0])]):
        assert main(['ensemble', *names, '--out', 'x.json', '--load-fit', 'fits/fit.json'])
        assert 'swapped' in capsys.readouterr().err


def test_the_held_out_gain_is_not_the_gain_on_the_fitted_images(monkeypatch, capsys):
    seen = []
    monkeypatch.setattr(fit, 'fitted_points', lambda scores, _: seen.append(len(scores)) or [])
    ensemble([detector(0)], '--ann', write('gt.json', scene_truth()), '--save-fit', 'fit.json')
    assert seen == [320] * 5 + [400]
    assert 'the best file alone' in capsys.readouterr().out


def test_it_equals_the_function():
    boxes, scores, labels = clustered_boxes(300, 0, 3)
    lists = [np.array_split(field, 2) for field in (boxes, scores, labels)]
    files = [
        [
            detection(1, int(c), [*b[:2].tolist(), *(b[2:] - b[:2]).tolist()], float(s))
            for b, s, c in zip(*model)
        ]
        for model in zip(*lists)
    ]
    fused = ensemble(files, '--weights', '2', '1', '--conf-type', 'box_and_model_avg')
    boxes, scores, labels = ops.weighted_boxes_fusion(*lists, [2, 1], conf_type='box_and_model_avg')
    boxes[:, 2:] -= boxes[:, :2]
    np.testing.assert_allclose([entry['bbox'] for entry in fused], boxes, atol=1e-3)
    np.testing.assert_allclose([entry['score'] for entry in fused], scores, atol=1e-6)
    assert [entry['category_id'] for entry in fused] == labels.tolist()


@pytest.mark.parametrize(
    'args, scores',
    [
        ('--method nms', [0.8, 0.6]),
        ('--method nms --weights 1 4', [0.4, 0.15]),
        ('--method soft_nms --set method=gaussian sigma=1', [0.8, 0.2048, 0.6]),
        ('--conf-type max', [0.8, 0.6]),
        ('--iou-thr 0.9 --max-per-class 1', [0.4, 0.3]),
        ('--conf-thr 0.5', [0.6]),
        ('--skip-box-thr 0.5', [0.4, 0.3]),
    ],
)
def test_options(args, scores):
    assert [
        round(entry['score'], 4) for entry in ensemble([FIRST, SECOND], *args.split())
    ] == scores


def test_ann_prints_the_map_of_each_file(capsys):
    texts = [dict(entry, image_id=str(entry['image_id'])) for entry in FIRST]
    assert ensemble(
        [texts, SECOND, []], '--ann', write('gt.json', TRUTH), '--weights', '1', '1', '0'
    )
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:5]]
    assert [(row[0], float(row[2])) for row in rows] == [
        ('0.json', 0.95),
        ('1.json', 0.4),
        ('2.json', 0),
        ('out/fused.json', 1),
    ]


@pytest.mark.parametrize(
    'content, cause',
    [
        (b'', 'not valid JSON'),
        (json.dumps(FIRST).encode()[:-9], 'not valid JSON'),
        (b'\x80\x04\x95 pickle', 'outfile_prefix'),
        (b'["\xe9"]', 'UTF-8'),
        (b'{}\n{}\n{', 'line 3'),
        (dict(TRUTH, annotations=FIRST, categories=[dict(id=7, name='dog')]), "was 'cat'"),
        (TRUTH, 'annotation file'),
        ([FIRST], 'detection 1 is'),
        ([FIRST[0], dict(image_id=1)], "detection 2 has no 'category_id'"),
        ([detection(bbox=(1, 2, 3))], 'four numbers'),
        ([detection(score=80)], 'from 0 to 1'),
        ([detection(score=None)], 'from 0 to 1'),
        ([detection(score='n/a')], "'n/a'"),
        ([detection(image=[1])], 'image_id'),
        ([detection('7'), detection('007')], 'same id'),
        ([detection(3)], 'image 3 is not in gt.json'),
        ([detection(category=0)], 'none of its category ids'),
    ],
    ids=range(17),
)
def test_a_wrong_file_gets_one_line(content, cause, capsys):
    assert ensemble([FIRST, content], '--ann', write('gt.json', TRUTH)) is None
    (line,) = capsys.readouterr().err.splitlines()
    assert '1.json' in line
    assert cause in line
    assert not os.path.exists('out')


def test_wrong_arguments_get_one_line(capsys, monkeypatch):
    write('0.json', FIRST)
    os.symlink('0.json', 'link.json')
    for args, cause in [
        (['--out', 'link.json'], 'would overwrite'),
        (['--out', '.'], 'regular file'),
        (['--out', write('tuned.py', b'model = {}')], 'would overwrite the config'),
        (['--category-map', '+1', '+1'], 'one for each of the 1'),
        (['--category-map', 'cat'], 'pairs such as'),
        (['--category-map', '0-based'], 'give --ann'),
        (['--ann', '.'], 'convert VOC or YOLO labels'),
        (['--ann', write('1.xml', b'<annotation/>')], 'convert VOC or YOLO labels'),
        (['--weights', '1', '2'], 'one weight for each'),
        (['--method', 'nms', '--conf-type', 'avg'], 'conf_type'),
        (['--save-fit', 'fit.json'], 'give --ann'),
        (['--save-fit', 'fit.json', '--ann', write('gt.json', TRUTH)], 'at least 5 images'),
        (['--save-fit', 'gt.json', '--ann', 'gt.json'], 'would overwrite'),
        (['--load-fit', 'gt.json'], 'not written by ensemble --save-fit'),
        (['--ann', 'missing.json'], 'missing.json'),
        (['--ann', '0.json'], '0.json: not a COCO annotation file'),
    ]:
        assert ensemble([FIRST], *args) is None
        (line,) = capsys.readouterr().err.splitlines()
        assert cause in line
    monkeypatch.setattr(entries, 'MAX_FILE_BYTES', 9)
    assert ensemble([FIRST]) is None
    assert 'limit' in capsys.readouterr().err


def test_endless_nesting_gets_one_line():
    # In a process of its own: on Python 3.8, hypothesis's GC callback aborts at that depth.
    command = [COMMAND, 'ensemble', write('deep.json', b'[' * 100_000), '--out', 'b.json']
    (line,) = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    assert 'deep.json: not valid JSON' in line


def test_the_installed_command_starts_without_importing_mmdet():
    command = [COMMAND, 'ensemble', write('a.json', FIRST)]
    env = dict(os.environ, PYTHONPROFILEIMPORTTIME='1')
    done = subprocess.run([*command, '--out', 'b.json'], env=env, capture_output=True, text=True)
    assert done.returncode == 0
    assert 'numba' in done.stderr
    assert 'torch' not in done.stderr


def test_a_failed_write_leaves_the_old_output(monkeypatch, capsys):
    def full(_):
        raise OSError(28, 'No space left on device')

    before = ensemble([FIRST])
    monkeypatch.setattr(os, 'fsync', full)
    assert ensemble([SECOND]) is None
    assert 'No space left' in capsys.readouterr().err
    assert os.listdir('out') == ['fused.json']
    with open('out/fused.json') as file:
        assert json.load(file) == before


values = st.recursive(
    st.one_of(st.none(), st.booleans(), st.integers(), st.just(10**400), st.floats(), st.text()),
    lambda inner: st.lists(inner, max_size=4),
    max_leaves=5,
)
changes = st.dictionaries(st.sampled_from(list(FIRST[0])), values, max_size=1)
odd_boxes = st.lists(st.floats(), min_size=4, max_size=4).map(lambda box: dict(bbox=box))


@settings(max_examples=300)
@given(st.lists(changes | odd_boxes, max_size=3))
def test_any_file_gives_an_error_or_sound_output(changes):
    fused = ensemble([[{**detection(), **change} for change in changes], [detection(category=3)]])
    assert fused is None or 3 in [entry['category_id'] for entry in fused]
    for entry in fused or ():
        assert np.isfinite(entry['bbox']).all()
        assert 0 <= entry['score'] <= 1
