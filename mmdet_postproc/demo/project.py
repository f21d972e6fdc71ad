"""Writing the toy detector as a user's project: a stock config, a checkpoint and a data set."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from pathlib import Path

from .. import runtime
from ..tuning.literal import literal
from . import CHECKPOINT, CONFIGS
from .scenes import CLASSES, Scene, write_coco


def write_project(folder: Path, val: Sequence[Scene], test: Sequence[Scene]) -> tuple[Path, Path]:
    """Write the project into ``folder``, and return the paths of the config and the checkpoint."""
    splits = {}
    for name, scenes in dict(val=val, test=test).items():
        images = folder.resolve() / name
        images.mkdir(parents=True, exist_ok=True)
        options = runtime.coco_test_options(write_coco(scenes, images), images, CLASSES)
        if runtime.NAME == 'mmdet3':  # as real configs do, so that an export can name the size
            resize = dict(type='Resize', scale=scenes[0].image.shape[1::-1], keep_ratio=True)
            options['test_dataloader.dataset.pipeline.1'] = resize
        splits[name] = runtime.plain(runtime.load_config(CONFIGS / f'{runtime.NAME}.py', options))
    settings = runtime.with_val_split(splits['test'], splits['val'])
    config, checkpoint = folder / 'toy.py', folder / 'toy.pth'
    config.write_text(''.join(f'{key} = {literal(value)}\n' for key, value in settings.items()))
    shutil.copyfile(CHECKPOINT, checkpoint)
    return config, checkpoint
