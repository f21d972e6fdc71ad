"""Measure the mAP of every method on the BCCD test split, and draw the methods side by side.

    MMDET_POSTPROC_ASSETS=FOLDER python tools/methods.py docs/methods.png

Needs mmdet 3. Every method runs with its defaults or its paper's values; nothing is tuned.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from bench.real import in_assets, load, run_test_py
from bench.timing import row, table
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from mmdet_postproc import cli, runtime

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
_SHOWN_FROM = 0.15


def evaluate(name: str, nms: dict[str, Any], postproc: dict[str, Any]) -> runtime.Evaluation:
    config, checkpoint = load(name)
    config = runtime.to_plugin(config)
    config.merge_from_dict({'model.test_cfg.nms': dict(nms), 'model.test_cfg.postproc': postproc})
    with runtime.quiet():
        return runtime.run_test(config, runtime.build_detector(config, checkpoint))


def through_test_py(name: str, folder: str, *arguments: str) -> float:
    config, checkpoint = load(name)
    runtime.to_plugin(config).dump(f'{folder}/config.py')
    return run_test_py(f'{folder}/config.py', checkpoint, folder, *arguments)[0]


def draw(path: Path, found: dict[str, runtime.Evaluation]) -> None:
    import mmcv

    samples = runtime.Split(load(MODELS[0])[0], 'test').samples
    index = int(np.argmax([len(sample.truth.labels) for sample in samples]))
    figure = Figure(figsize=(12, 6.6), layout='constrained')
    for axes, method in zip(figure.subplots(2, 3).flat, DRAWN):
        boxes, scores, _ = found[method].detections[index]
        shown = scores >= _SHOWN_FROM
        axes.imshow(mmcv.imread(samples[index].path, channel_order='rgb'))
        for x, y, width, height in samples[index].truth.boxes:
            axes.add_patch(Rectangle((x, y), width, height, fill=False, color='white', linewidth=1))
        for (x1, y1, x2, y2), score in zip(boxes[shown], scores[shown]):
            box = Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, color='navy')
            axes.add_patch(box).set_linewidth(4 * score)
        axes.set_title(f'{method}: {shown.sum()} boxes')
        axes.set_axis_off()
    objects = len(samples[index].truth.labels)
    figure.supxlabel(
        f'White: the {objects} labelled cells. Blue: detections from a score of {_SHOWN_FROM}, '
        'thicker with the score.'
    )
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('picture', type=Path)
    picture = parser.parse_args().picture.resolve()
    with in_assets(), tempfile.TemporaryDirectory() as folder:
        table('mAP on BCCD test', 'Method', 'FCOS', 'ATSS')
        found = {}
        for method, changes in METHODS.items():
            evaluations = [evaluate(name, *changes) for name in MODELS]
            row(method, *(f'{one.metrics["bbox_mAP"]:.3f}' for one in evaluations))
            found[method] = evaluations[0]
        draw(picture, found)

        for merge, iou in (('nms', 0.5), ('wbf', 0.55)):
            options = ['tta_model.type=PostProcTTAModel', f'tta_model.tta_cfg.nms.type={merge}']
            options += [f'tta_model.tta_cfg.nms.iou_threshold={iou}']
            arguments = ('--tta', '--cfg-options', *options)
            maps = (through_test_py(name, folder, *arguments) for name in MODELS)
            row(f'Flip TTA, merged by {merge}', *(f'{value:.3f}' for value in maps))

        for name in MODELS:
            prefix = f'test_evaluator.outfile_prefix={folder}/{name}'
            through_test_py(name, folder, '--cfg-options', prefix)
        for method in ('wbf', 'nms'):
            print(f'\nThe ensemble, by {method}:')
            files = [f'{folder}/{name}.bbox.json' for name in MODELS]
            options = ['--ann', 'bccd/annotations/test.json', '--method', method]
            cli.main(['ensemble', *files, '--out', f'{folder}/fused.json', *options])


if __name__ == '__main__':
    main()
