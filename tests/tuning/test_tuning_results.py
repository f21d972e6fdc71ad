"""``tune --results`` and ``apply``, with the report and the work folder."""

import csv
import errno
import json
import os
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import reference
from bench.coco_eval import coco_map
from made_up import generated, trials_of
from PIL import Image

from mmdet_postproc import InputError, OptionError, runtime
from mmdet_postproc.cli import main
from mmdet_postproc.tuning import Plan, apply, tune_results
from mmdet_postproc.tuning.work_dir import OUTPUTS, claimed

pytestmark = pytest.mark.one_stack
IDS = (7, 3, 20)
NAMES = [
    '</h3><script>alert(1)</script>',
    '=1+1,"\n@x\x1b[2J',
    "'\nraise SystemExit # {{ 7*7 }} \\ é",
]
QUICK = Plan(nms_iou=(0.4, 0.95), folds=2)


def write_files(folder, seed, names=NAMES):
    """A detector whose NMS leaves duplicates, and which is timid about its second class."""
    folder.mkdir(exist_ok=True)
    images, results, annotations = generated(60, seed=seed), [], []
    trials = trials_of(images, names, dict(nms=dict(type='nms', iou_threshold=0.8)))
    for number, (each, found) in enumerate(zip(images, trials.detections(trials.start))):
        for (x, y, right, bottom), score, label in zip(
            *(field.tolist() for field in reference.arrays(found))
        ):
            own = dict(bbox=[x, y, right - x, bottom - y], score=score / (1 + 3 * (label == 1)))
            results.append(dict(own, image_id=number, category_id=IDS[label], tag=len(results)))
        for box, label, kind in zip(*(field.tolist() for field in each.truth)):
            annotations.append(
                dict(image_id=number, category_id=IDS[label], bbox=box, iscrowd=kind)
            )
    truth = dict(
        images=[dict(id=number, file_name='photo.png') for number in range(len(images))],
        categories=[dict(id=id_, name=name) for id_, name in zip(IDS, names)],
        annotations=annotations,
    )
    Image.new('RGB', (640, 640), 'gray').save(folder / 'photo.png')
    for name, content in (('found.json', results), ('truth.json', truth)):
        (folder / name).write_text(json.dumps(content))
    return folder / 'found.json', folder / 'truth.json'


def read(path):
    return json.loads(path.read_text())


def score(results, truth):
    columns = (
        [each[key] for each in read(results)]
        for key in ('image_id', 'category_id', 'bbox', 'score')
    )
    return coco_map(read(truth), *columns)


@pytest.fixture(scope='module')
def files(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp('files'), 0)


@pytest.fixture(scope='module')
def tuned(files, tmp_path_factory):
    work_dir = tmp_path_factory.mktemp('work')
    return work_dir, tune_results(*files, work_dir, QUICK, progress=False)


def test_apply_gives_the_tuners_detections(files, tuned, tmp_path):
    work_dir, result = tuned
    assert result.test_cfg['nms'] == dict(type='nms', iou_threshold=0.4)
    assert {'calibration', 'conf_thr'} <= set(result.test_cfg['postproc'])
    done = apply(work_dir, files[0], tmp_path / 'out.json')
    assert score(*files) == pytest.approx(result.before[:2], abs=1e-4)
    assert score(tmp_path / 'out.json', files[1]) == pytest.approx(result.after[:2], abs=1e-4)
    given, left = read(files[0]), read(tmp_path / 'out.json')
    assert done == (len(given), len(left), 0)
    expected = np.concatenate([each.scores for each in result.trials.detections(result.test_cfg)])
    assert np.array_equal(np.float32([each['score'] for each in left]), expected)
    assert all({**given[each['tag']], 'score': each['score']} == each for each in left)


def test_it_gains_on_another_file_without_any_mm_package(files, tmp_path):
    found, truth = write_files(tmp_path / 'new', 1)
    commands = [
        f'tune --results {files[0]} --ann {files[1]} --work-dir . --objective map --folds 2',
        f'apply . {found} --out all.json',
        f'apply . {found} --out few.json --operating-point',
    ]
    code = (
        "import sys; sys.modules.update(dict.fromkeys(('mmdet', 'mmcv', 'mmengine', 'torch')));"
        'from mmdet_postproc.cli import main; sys.exit(any(main(c.split()) for c in sys.argv[1:]))'
    )
    path = dict(PYTHONPATH=os.pathsep.join(sys.path))
    done = subprocess.run(
        [sys.executable, '-c', code, *commands],
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env={**os.environ, **path},
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert '\x1b' not in done.stdout
    assert all((tmp_path / name).exists() for name in OUTPUTS)
    assert score(tmp_path / 'all.json', truth).mean_ap > score(found, truth).mean_ap + 0.02
    assert len(read(tmp_path / 'few.json')) < len(read(tmp_path / 'all.json')) / 2


def test_what_it_writes_can_be_pasted_into_a_config(tuned, tmp_path, capsys):
    base = Path(__file__).parents[2] / 'configs' / runtime.NAME / 'fcos_r50_soft_nms.py'
    config = tmp_path / 'pasted.py'
    config.write_text(f'_base_ = {str(base)!r}\n{(tuned[0] / "tuned.py").read_text()}')
    assert main(['check', str(config), '--cfg-options', 'model.bbox_head.num_classes=3']) == 0
    assert 'nms: iou_threshold=0.4,' in capsys.readouterr().out
    assert runtime.load_config(config).model.test_cfg.postproc == tuned[1].test_cfg['postproc']


def test_a_suppression_that_removes_nothing_does_not_replace_the_configs(files, tmp_path):
    result = tune_results(*files, tmp_path, Plan(nms_iou=(0.85, 0.9)), progress=False)
    assert result.test_cfg['nms'] is None
    assert 'nms=' not in (tmp_path / 'tuned.py').read_text()


def test_apply_knows_the_categories(files, tuned, tmp_path):
    entries, other = read(files[0]), tmp_path / 'other.json'
    other.write_text(json.dumps([*entries, dict(entries[0], category_id=99, score=1e-3)]))
    with pytest.raises(InputError, match='category_id 99 is not among those'):
        apply(tuned[0], other, tmp_path / 'out.json')
    with pytest.raises(InputError, match='no separate operating point'):
        apply(tuned[0], files[0], tmp_path / 'out.json', operating_point=True)
    with pytest.raises(InputError, match='would overwrite'):
        apply(tuned[0], other, other)

    result = tune_results(other, files[1], tmp_path, QUICK, progress=False)
    assert result.test_cfg == tuned[1].test_cfg
    assert apply(tmp_path, other, tmp_path / 'out.json').untuned == 1
    assert read(tmp_path / 'out.json')[0] == read(other)[-1]


def test_names_stay_text(tuned):
    work_dir, result = tuned
    config, text = {}, (work_dir / 'tuned.py').read_text()
    exec(text, config)
    assert config['model']['test_cfg']['postproc']['class_names'] == NAMES
    assert '{{' not in text

    with open(work_dir / 'grid.csv', newline='', encoding='utf-8') as file:
        header, *rows = csv.reader(file)
    assert header[-4:-1] == [f'class {label}: {name}' for label, name in enumerate(NAMES)]
    assert [json.loads(row[-1]) for row in rows] == [cell.test_cfg for cell in result.grid.cells]
    assert [each['name'] for each in read(work_dir / 'results.json')['after']['classes']] == NAMES

    tags, texts = page_of(work_dir)
    assert set(NAMES) <= set(texts)
    assert not {'script', 'link'} & {name for name, _ in tags}


def page_of(work_dir):
    tags, texts, page = [], [], HTMLParser()
    page.handle_starttag = lambda name, pairs: tags.append((name, dict(pairs)))
    page.handle_data = texts.append
    page.feed((work_dir / 'report.html').read_text(encoding='utf-8'))
    return tags, texts


def test_the_page_holds_its_pictures(tuned):
    tags, _ = page_of(tuned[0])
    links = [own[key] for _, own in tags for key in ('href', 'src') if key in own]
    assert sum(link.startswith('data:image/jpeg;base64,') for link in links) == 3
    assert all(link.startswith(('data:', '#')) for link in links)
    assert {own['class'] for name, own in tags if name == 'rect'} == {'found', 'missed', 'wrong'}
    assert sum(name == 'circle' for name, _ in tags) > 10


@pytest.mark.parametrize('renames', range(4))
def test_a_run_that_dies_in_its_last_writes_leaves_no_mix(files, tmp_path, monkeypatch, renames):
    for name in OUTPUTS:
        (tmp_path / name).write_text('old')
    left, replace = iter(range(renames)), os.replace

    def dying(source, target):
        if next(left, None) is None:
            raise KeyboardInterrupt
        replace(source, target)

    monkeypatch.setattr(os, 'replace', dying)
    with pytest.raises(KeyboardInterrupt):
        tune_results(*files, tmp_path, Plan(refine='grid', folds=2, nms_iou=[0.5]), progress=False)
    there = [name for name in OUTPUTS if (tmp_path / name).exists()]
    assert len(there) == renames
    assert 'tuned.py' not in there
    assert all((tmp_path / name).read_bytes() != b'old' for name in there)


def test_a_folder_that_cannot_serve_is_refused_before_the_files_are_read(tmp_path, monkeypatch):
    def refusal(work_dir):
        with pytest.raises(InputError) as error:
            tune_results('absent.json', 'absent.json', work_dir)
        return str(error.value)

    (tmp_path / 'file').touch()
    assert 'cannot write in' in refusal(tmp_path / 'file' / 'work')
    usage = shutil.disk_usage(tmp_path)._replace(free=4096)
    monkeypatch.setattr(shutil, 'disk_usage', lambda _: usage)
    assert 'has no room' in refusal(tmp_path)


def test_two_runs_cannot_share_a_folder(tmp_path):
    with claimed(tmp_path, []):
        child = os.fork()
        if child == 0:
            try:
                with claimed(tmp_path, []):
                    os._exit(0)
            except BaseException as error:
                os._exit(errno.EBUSY if 'another run of tune is using' in str(error) else 1)
        assert os.WEXITSTATUS(os.waitpid(child, 0)[1]) == errno.EBUSY


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        ('--results found.json', 'give CONFIG and CHECKPOINT, or --results and --ann'),
        ('--results found.json --ann truth.json --split test', 'cannot be combined'),
        ('--results truth.json --ann truth.json', 'annotation file'),
        ('--results found.json --ann truth.json --images absent', 'not a folder'),
        ('--results found.json --ann truth.json --each-class', 'does not use it'),
    ],
)
def test_a_mistake_is_one_line(files, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(files[0].parent)
    assert main(['tune', '--work-dir', str(tmp_path), *arguments.split()]) == 1
    assert message in capsys.readouterr().err


def test_names_the_missing_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, 'jinja2', None)
    with pytest.raises(ModuleNotFoundError, match=r'mmdet-postproc\[tune\]'):
        tune_results(tmp_path / 'results.json', tmp_path / 'truth.json', tmp_path / 'tuned')


def test_classes_are_kept_and_merged_in_the_results_and_in_the_truth(tmp_path):
    found, truth = write_files(tmp_path, 0, ['person', 'car', 'truck'])
    options = '--folds 2 --keep-classes car --merge-classes car=truck'
    assert (
        main(f'tune --results {found} --ann {truth} --work-dir {tmp_path} {options}'.split()) == 0
    )
    apply(tmp_path, found, tmp_path / 'out.json')
    given, written = read(found), read(tmp_path / 'out.json')
    assert {each['category_id'] for each in written} == {IDS[1]}
    assert {given[each['tag']]['category_id'] for each in written} == {IDS[1], IDS[2]}

    content = read(truth)
    cars = [each for each in content['annotations'] if each['category_id'] != IDS[0]]
    content['annotations'] = [dict(each, category_id=IDS[1]) for each in cars]
    (tmp_path / 'cars.json').write_text(json.dumps(content))
    plan = Plan(folds=2, keep_classes=['car'], merge_classes={'car': ['truck']})
    result = tune_results(found, truth, tmp_path / 'again', plan, progress=False)
    expected = score(tmp_path / 'out.json', tmp_path / 'cars.json')
    assert result.after[:2] == pytest.approx(expected, abs=1e-4)


def test_a_precision_target_for_a_merged_class_is_refused(tmp_path):
    files = write_files(tmp_path, 0, ['person', 'car', 'truck'])
    plan = Plan(each_class={'truck': 0.9}, merge_classes={'car': ['truck']})
    with pytest.raises(OptionError, match="'truck'.*merged into another"):
        tune_results(*files, tmp_path, plan, progress=False)
