"""Run a toy detector with stock mmdet and with the plugin, and compare them."""

from __future__ import annotations

import argparse
import shlex
from pathlib import Path

from ..errors import InputError

_SEED = 0
_SCENES, _VAL_SCENES = 8, 6
# About the size at which mmdet tests on COCO, so that the head has a usual number of priors.
_WIDTH, _HEIGHT = 1024, 768
_PICTURE_SUFFIXES = ('.png', '.jpg', '.jpeg', '.pdf', '.svg')
_ROW = '{:<28}{:>7}{:>19}{:>11}'


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--work-dir',
        type=Path,
        default=Path('work_dirs', 'demo'),
        help='the folder for the config, checkpoint and images (default: %(default)s)',
    )
    parser.add_argument(
        '--out', type=Path, help='the before-and-after picture (default: WORK_DIR/picture.png)'
    )


def run(args: argparse.Namespace) -> int:
    out = args.out or args.work_dir / 'picture.png'
    if out.suffix.lower() not in _PICTURE_SUFFIXES:
        raise InputError(f'--out is {out}, but must end in {", ".join(_PICTURE_SUFFIXES)}')
    out.parent.mkdir(parents=True, exist_ok=True)

    import numpy as np

    from ..demo.compare import compare
    from ..demo.picture import save_picture
    from ..demo.project import write_project
    from ..demo.scenes import CLASSES, generate

    rng = np.random.default_rng(_SEED)
    scenes = [generate(rng, _WIDTH, _HEIGHT) for _ in range(_SCENES)]
    val = [generate(rng, _WIDTH, _HEIGHT) for _ in range(_VAL_SCENES)]
    config, checkpoint = write_project(args.work_dir, val, scenes)
    objects = sum(len(scene.boxes) for scene in scenes)
    print(
        f"A toy FCOS in mmdet's test loop, on {len(scenes)} generated {_WIDTH}x{_HEIGHT} scenes "
        f'({objects} objects, {len(CLASSES)} classes).\n'
        'They are crowded on purpose: on real data Soft-NMS, which mmcv has too, gains far less.\n'
        'Times are medians per image, after a warm-up that compiles the kernels on the first run.\n'
    )
    print(_ROW.format('', 'mAP', 'post-processing', 'speed-up'), flush=True)
    results = []
    for result in compare(config, checkpoint):
        results.append(result)
        speed_up = results[0].seconds / result.seconds
        cells = f'{result.mean_ap:.3f}', f'{result.seconds * 1e3:.2f} ms', f'{speed_up:.1f}x'
        print(_ROW.format(result.name, *cells), flush=True)

    panels = {result.name: result.detections[0] for result in (results[0], results[-1])}
    save_picture(out, scenes[0], panels)
    files, tuned = shlex.join(map(str, (config, checkpoint))), args.work_dir.parent / 'tuned'
    print(
        f'\nThe first scene, before and after: {out}\n\n'
        'Next, tune this detector. docs/walkthrough.md goes on from there to an ONNX graph.\n'
        "With the checkout's environment, put `python tools/env.py` before each command.\n\n"
        f'  mmdet-postproc tune {files} --work-dir {shlex.quote(str(tuned))} --objective map'
    )
    return 0
