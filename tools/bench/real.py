"""Trained detectors on real images, from the folder that ``MMDET_POSTPROC_ASSETS`` names."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any, Iterator

import mmdet
import numpy as np
import torch

from mmdet_postproc import runtime

from . import zoo
from .heads import COLUMNS, compare
from .timing import Setup, require_equal, row, table

MODELS = ('fcos_r18_bccd', 'atss_r18_bccd', 'yolox_nano_coco', 'yolox_nano_as_atss_coco')
TEST_PY = Path(mmdet.__file__).parent / '.mim' / 'tools' / 'test.py'


@contextlib.contextmanager
def in_assets() -> Iterator[Path]:
    """The configs' paths are relative to that folder."""
    folder, before = os.environ.get('MMDET_POSTPROC_ASSETS'), os.getcwd()
    if not folder:
        raise SystemExit('this suite needs MMDET_POSTPROC_ASSETS: see docs/development.md')
    os.chdir(folder)
    try:
        yield Path.cwd()
    finally:
        os.chdir(before)


def load(name: str) -> tuple[Any, str]:
    """The stock config and the checkpoint of a model. Call it ``in_assets``."""
    return runtime.load_config(f'configs/{runtime.NAME}/{name}.py'), f'weights/{name}.pth'


def gfl(assets: Path) -> tuple[Any, Any, list[tuple[Any, Any]]]:
    """A stock head, its twin, and (outputs, metas) of each of NanoDet's stored images."""
    anchors = dict(ratios=[1.0], scales=[1], strides=[8, 16, 32], center_offset=0.5)
    changes: Any = dict(reg_max=7, anchor_generator=dict(type='AnchorGenerator', **anchors))
    images = []
    for path in sorted((assets / 'gfl_outputs').glob('*.npz')):
        with np.load(path) as stored:
            maps = [[stored[f'{kind}_{level}'] for level in range(3)] for kind in ('cls', 'reg')]
            meta = zoo.meta(*stored['img_shape'][:2].tolist())
        outputs = [[torch.tensor(m).float().view(1, *m.shape[-3:]) for m in part] for part in maps]
        images.append((outputs, [meta]))
    return zoo.build('GFLHead', **changes), zoo.build_twin('GFLHead', **changes), images


def _captured(name: str) -> tuple[Any, Any, list[tuple[Any, Any]]]:
    """Like ``gfl``, with the outputs that a detector gives on its first test images."""
    config, checkpoint = load(name)
    detector, images = runtime.build_detector(config, checkpoint), []
    forward = detector.bbox_head.forward

    def noting(features: Any) -> Any:
        images.append(forward(features))
        return images[-1]

    detector.bbox_head.forward = noting
    list(runtime.Split(config, 'test').predict(detector, range(6), torch.device('cpu')))
    twin = runtime.build_detector(runtime.to_plugin(config)).bbox_head
    size = [8 * side for side in images[0][0][0].shape[2:]]
    return detector.bbox_head, twin, [(outputs, [zoo.meta(*size)]) for outputs in images]


def real_outputs(setup: Setup) -> None:
    """The outputs of trained networks."""
    table('Real outputs (of six images, the one with the median speed-up)', 'Model', *COLUMNS)
    with in_assets() as assets:
        for name in (*MODELS, 'NanoDet as GFL'):
            with runtime.quiet():
                stock, twin, images = _captured(name) if name in MODELS else gfl(assets)
            timings = [compare(name, stock, twin, *image, setup) for image in images]
            row(name, *sorted(timings, key=lambda timing: timing.ratios)[3].cells)


def end_to_end(setup: Setup) -> None:
    """Images a second through mmdet's tools/test.py."""
    table('Through tools/test.py', 'Model', 'mAP', 'Stock, images/s', 'Twin, images/s', 'Speed-up')
    with in_assets(), tempfile.TemporaryDirectory() as folder:
        for name in MODELS[: 1 if setup.quick else None]:
            config, checkpoint = load(name)
            paths = [f'{folder}/stock.py', f'{folder}/twin.py']
            if not zoo.MMDET2:  # its clock then averages over all but the first few images
                config.merge_from_dict({'log_processor.window_size': 45})
            config.dump(paths[0])
            runtime.to_plugin(config).dump(paths[1])
            rounds = range(1 if setup.quick else 5)
            runs = [[run_test_py(path, checkpoint, folder) for path in paths] for _ in rounds]
            (stock_map, _), (twin_map, _) = runs[0]
            require_equal(name, None if stock_map == twin_map else f'mAP {stock_map}, {twin_map}')
            stock, twin = (median(rate for _, rate in own) for own in zip(*runs))
            row(name, twin_map, stock, twin, f'{twin / stock:.2f}x')


def run_test_py(config: str, checkpoint: str, folder: str, *arguments: str) -> tuple[float, float]:
    """The mAP, and the rate by mmdet's own clock."""
    command = [sys.executable, str(TEST_PY), config, checkpoint, '--work-dir', folder]
    command += ['--eval', 'bbox'] * zoo.MMDET2 + list(arguments)
    env = dict(os.environ, OMP_NUM_THREADS=str(torch.get_num_threads()))
    # glibc tunes these to the blocks that were freed before, which moves the network's own time.
    env.update(MALLOC_MMAP_THRESHOLD_=str(2**25), MALLOC_TRIM_THRESHOLD_=str(2**30))
    log = subprocess.run(command, env=env, check=True, capture_output=True, text=True).stdout
    mean_ap = float(re.findall(r"bbox_mAP(?::|',) ([\d.]+)", log)[-1])
    if zoo.MMDET2:
        return mean_ap, float(re.findall(r'([\d.]+) task/s', log)[-1])
    return mean_ap, 1 / float(re.findall(r'eta: .*? time: ([\d.]+)', log)[-1])
