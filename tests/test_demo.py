import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from mmdet_postproc import demo, runtime
from mmdet_postproc.cli import main
from mmdet_postproc.demo import picture, scenes

ROOT = Path(__file__).parents[1]


def python(*args, **options):
    done = subprocess.run([sys.executable, *args], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope='module')
def installed(tmp_path_factory):
    """One run of the demo from a built wheel, in an empty folder outside the checkout."""
    source, site, cwd, temp = map(tmp_path_factory.mktemp, ('source', 'site', 'cwd', 'temp'))
    shutil.copytree(
        ROOT / 'mmdet_postproc',
        source / 'mmdet_postproc',
        ignore=shutil.ignore_patterns('__pycache__'),
    )
    for name in ('LICENSE', 'README.md', 'pyproject.toml', 'setup.cfg'):
        shutil.copy(ROOT / name, source)
    python('-m', 'build', '--wheel', '--no-isolation', cwd=source)
    (wheel,) = source.glob('dist/*.whl')
    python('-m', 'pip', 'install', '--no-deps', '--no-index', '--target', site, wheel)

    options = dict(cwd=cwd, env=dict(os.environ, PYTHONPATH=str(site), TMPDIR=str(temp)))
    output = python(site / 'bin' / 'mmdet-postproc', 'demo', **options)
    origin = python('-c', 'import mmdet_postproc; print(mmdet_postproc.__file__)', **options)
    return SimpleNamespace(
        site=site, cwd=cwd, temp=temp, output=output, origin=Path(origin.splitlines()[-1])
    )


def test_the_installed_copy_is_the_one_that_runs(installed):
    assert installed.site in installed.origin.parents
    # Only a prediction fills the kernel cache, so this is the demo's own trace.
    assert list(installed.site.rglob('*.nbi'))


def test_the_plugin_matches_stock_and_soft_nms_beats_it(installed):
    rows = re.findall(r'^(\w.*?) +(\d\.\d{3}) +[\d.]+ ms +[\d.]+x$', installed.output, re.M)
    mean_ap = {name: float(value) for name, value in rows}
    stock = mean_ap['stock mmdet, NMS']
    assert stock > 0.5
    assert mean_ap['plugin, same settings'] == stock
    assert mean_ap['plugin, Gaussian Soft-NMS'] > stock + 0.02
    assert 'toy' in installed.output


def test_it_leaves_only_a_work_folder_and_says_how_to_go_on(installed):
    assert [path.name for path in installed.cwd.iterdir()] == ['work_dirs']
    picture, *files = re.findall(r'work_dirs/demo/\S+', installed.output)
    assert cv2.imread(str(installed.cwd / picture)).std() > 0
    assert [(installed.cwd / name).exists() for name in files] == [True, True]
    assert not list(installed.temp.rglob('*.bmp'))


def test_an_unknown_picture_format_is_refused_before_any_work(tmp_path, capsys):
    assert main(['demo', '--out', str(tmp_path / 'picture.txt')]) == 1
    out, err = capsys.readouterr()
    assert 'picture.txt' in err and '.png' in err
    assert not out


def test_the_checkpoint_is_under_one_megabyte():
    assert demo.CHECKPOINT.stat().st_size < 1_000_000


def test_scenes_repeat_and_keep_their_objects_inside():
    first, again = (scenes.generate(np.random.default_rng(3), 320, 160) for _ in range(2))
    for ours, theirs in zip(first, again):
        np.testing.assert_array_equal(ours, theirs)
    assert len(first.boxes) == len(first.labels) > 0
    assert (first.boxes >= 0).all() and (first.boxes[:, 2:] <= (320, 160)).all()


def test_the_picture_matches_each_object_once_and_by_class():
    a, b, c = [0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10]
    scene = scenes.Scene(None, np.float32([a, b, c]), np.array([0, 0, 0]))
    detections = runtime.Prediction(
        # past the best three, a hit, its duplicate, the wrong class
        boxes=np.float32([c, a, a, b]),
        scores=np.float32([0.1, 0.9, 0.8, 0.7]),
        labels=np.array([0, 0, 0, 1]),
    )
    correct, wrong, missed = picture.judge(scene, detections)
    assert (correct.tolist(), wrong.tolist(), missed.tolist()) == ([a], [a, b], [b, c])
