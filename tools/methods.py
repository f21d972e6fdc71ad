"""Measure the mAP of every method on the BCCD test split, and draw the methods side by side.

    MMDET_POSTPROC_ASSETS=FOLDER python tools/methods.py docs/methods.jpg

Needs mmdet 3. The methods keep the config's IoU threshold and their own defaults.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from bench.real import in_assets, load
from bench.timing import row, table

from mmdet_postproc import runtime
from mmdet_postproc.demo import CHECKPOINT, CONFIGS
from mmdet_postproc.demo.picture import save_picture
from mmdet_postproc.demo.scenes import CLASSES, generate, write_coco

MODELS = ('fcos_r18_bccd', 'atss_r18_bccd')
#: Changes to the config's ``nms``, which keep its IoU threshold unless they say ``_delete_``.
METHODS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    'Hard NMS (stock)': ({}, {}),
    'DIoU NMS': (dict(metric='diou'), {}),
    'IoS NMS': (dict(metric='ios'), {}),
    'Class-agnostic NMS': (dict(class_agnostic=True), {}),
    'Soft-NMS, linear': (dict(type='soft_nms'), {}),
    'Soft-NMS, Gaussian': (dict(type='soft_nms', method='gaussian'), {}),
    'Soft-NMS, naive': (dict(type='soft_nms', method='naive'), {}),
    'sqrt + Gaussian Soft-NMS': (dict(type='soft_nms', method='gaussian'), dict(fusion='sqrt')),
    'Matrix NMS, linear': (dict(_delete_=True, type='matrix_nms', kernel='linear'), {}),
    'Matrix NMS, Gaussian': (dict(_delete_=True, type='matrix_nms'), {}),
    'WBF': (dict(type='wbf'), {}),
    'Hard NMS + score voting': ({}, dict(voting='score')),
    'Hard NMS + PAA voting': ({}, dict(voting='paa')),
    'Consensus + hard NMS': ({}, dict(consensus=0.5)),
    'Consensus + linear Soft-NMS + PAA voting': (
        dict(type='soft_nms'),
        dict(consensus=0.5, voting='paa'),
    ),
    'Hard NMS, one label': ({}, dict(multi_label=False)),
}
DRAWN = (
    'Hard NMS (stock)',
    'DIoU NMS',
    'IoS NMS',
    'Soft-NMS, Gaussian',
    'Matrix NMS, Gaussian',
    'WBF',
)


def configured(config: Any, method: str) -> Any:
    nms, postproc = METHODS[method]
    config = runtime.to_plugin(config)
    config.merge_from_dict({'model.test_cfg.nms': dict(nms), 'model.test_cfg.postproc': postproc})
    return config


def evaluate(config: Any, checkpoint: str | Path, method: str) -> runtime.Evaluation:
    config = configured(config, method)
    with runtime.quiet():
        return runtime.run_test(config, runtime.build_detector(config, checkpoint))


def draw(path: Path, folder: Path) -> None:
    """The demo's toy detector on one generated scene."""
    scene = generate(np.random.default_rng(3), 640, 448)
    data = runtime.coco_test_options(write_coco([scene], folder), folder, CLASSES)
    panels = {}
    for method in DRAWN:
        config = runtime.load_config(CONFIGS / f'{runtime.NAME}.py', data)
        panels[method] = evaluate(config, CHECKPOINT, method).detections[0]
    save_picture(path, scene, panels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('picture', type=Path)
    picture = parser.parse_args().picture.resolve()
    with in_assets(), tempfile.TemporaryDirectory() as folder:
        draw(picture, Path(folder))
        table('mAP on BCCD test', 'Method', 'FCOS', 'ATSS')
        for method in METHODS:
            evaluations = [evaluate(*load(name), method) for name in MODELS]
            row(method, *(f'{one.metrics["bbox_mAP"]:.3f}' for one in evaluations))


if __name__ == '__main__':
    main()
