import os
import re
import subprocess
import sys
from pathlib import Path

import mmdet
import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite('toy')
settings.register_profile(
    'seeded',
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile('seeded')

TEST_PY = Path(mmdet.__file__).parent / '.mim' / 'tools' / 'test.py'


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: item.path.name == 'test_every_kernel.py')
    if os.environ.get('MMDET_POSTPROC_LATER_STACK'):
        repeats = {item for item in items if item.get_closest_marker('one_stack')}
        config.hook.pytest_deselected(items=list(repeats))
        items[:] = [item for item in items if item not in repeats]


@pytest.fixture(scope='session')
def assets():
    folder = os.environ.get('MMDET_POSTPROC_ASSETS')
    if not folder:
        pytest.skip('set MMDET_POSTPROC_ASSETS to the folder of real images and trained detectors')
    return Path(folder).resolve()


@pytest.fixture(scope='session')
def mmdet_test(tmp_path_factory):
    """Run mmdet's own tools/test.py, and return the box mAP that it prints."""

    def run(config, checkpoint, *args, cwd=None, launcher=()):
        command = [sys.executable, *launcher, TEST_PY, config, checkpoint]
        command += ['--work-dir', tmp_path_factory.mktemp('work')]
        command += ['--eval', 'bbox'] * mmdet.__version__.startswith('2.') + list(args)
        done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
        return float(re.findall(r"bbox_mAP(?::|',) ([\d.]+)", done.stdout)[-1])

    return run
