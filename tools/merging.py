"""Measure test-time augmentation and ensembles on the BCCD test split, through tools/test.py.

    MMDET_POSTPROC_ASSETS=FOLDER python tools/merging.py [METHOD ...]

Needs mmdet 3. A method is a row of tools/methods.py. An ensemble's fit is made on the val split.
The word ``tiles`` in place of a method measures the manual's recipe for tiles, on COCO images.
"""

from __future__ import annotations

import argparse
import itertools
import json
import math
import re
import tempfile
from pathlib import Path
from typing import Any

import mmcv
import numpy as np
from bench.coco_eval import coco_map
from bench.real import in_assets, load, run_test_py
from bench.timing import row, table
from bench.zoo import unpack
from methods import METHODS, MODELS, configured
from mmdet.apis import inference_detector, init_detector

from mmdet_postproc import cli

USUAL = ('Hard NMS (stock)', 'Soft-NMS, Gaussian', 'Consensus + linear Soft-NMS + PAA voting')
TTA = ('--tta', '--cfg-options', 'tta_model.type=PostProcTTAModel')
MERGES = {
    'default': ('tta_model.tta_cfg.max_per_img=100',),
    'NMS at 0.55': ('tta_model.tta_cfg.nms.type=nms', 'tta_model.tta_cfg.nms.iou_threshold=0.55'),
}


def labels(split: str) -> str:
    return f'bccd/annotations/{split}.json'


def measure_views(name: str, method: str, folder: str) -> None:
    """Also leaves the model's result files, without augmentation, in ``folder``."""
    config, checkpoint = load(name)
    configured(config, method).dump(f'{folder}/config.py')

    def run(*arguments: str) -> float:
        return run_test_py(f'{folder}/config.py', checkpoint, f'{folder}/logs', *arguments)[0]

    for split in ('val', 'test'):
        alone = run(
            '--cfg-options',
            f'test_dataloader.dataset.ann_file=annotations/{split}.json',
            f'test_evaluator.ann_file={labels(split)}',
            f'test_evaluator.outfile_prefix={folder}/{name}.{split}',
        )
    merged = (run(*TTA, *options) for options in MERGES.values())
    row(name, *(f'{value:.3f}' for value in (alone, *merged)))


def measure_ensemble(folder: str) -> None:
    for split, *options in (
        ('test',),
        ('test', '--conf-type', 'avg'),
        ('val', '--save-fit', f'{folder}/fit.json'),
        ('test', '--load-fit', f'{folder}/fit.json'),
    ):
        print(f'\nThe ensemble on {split}', *options[:1])
        files = [f'{folder}/{name}.{split}.bbox.json' for name in MODELS]
        options += ['--ann', labels(split), '--out', f'{folder}/fused.json']
        if cli.main(['ensemble', *files, *options]):
            raise SystemExit(1)


def measure_tiles(side: int = 384, overlap: float = 0.2) -> None:
    manual = (Path(__file__).resolve().parents[1] / 'docs' / 'merging.md').read_text('utf-8')
    recipe: dict[str, Any] = {}
    exec(re.findall(r'```python\n([^`]*def merge_tiles[^`]*)```', manual)[0], recipe)
    config, checkpoint = load('yolox_nano_coco')
    model = init_detector(config, checkpoint, palette='random', device='cpu')
    truth = json.loads(Path('coco/annotations/instances_val2017_209.json').read_bytes())
    categories = np.array([category['id'] for category in truth['categories']])
    dataset = config.test_dataloader.dataset

    def starts(length: int) -> list[int]:
        count = max(math.ceil((length - side) / (side * (1 - overlap))), 0) + 1
        return np.linspace(0, max(length - side, 0), count).round().astype(int).tolist()

    found: dict[str, list[tuple]] = {'No tiles': [], f'Tiles of {side}': []}
    for entry in truth['images']:
        image = mmcv.imread(Path(dataset.data_root, dataset.data_prefix.img, entry['file_name']))
        height, width = image.shape[:2]
        corners = itertools.product(starts(width), starts(height))
        windows = [(x, y, min(x + side, width), min(y + side, height)) for x, y in corners]
        tiles = []
        for x1, y1, x2, y2 in dict.fromkeys([(0, 0, width, height), *windows]):
            result = inference_detector(model, image[y1:y2, x1:x2])
            tiles.append(((x1, y1, x2, y2), *unpack(result.pred_instances)))
        _, boxes, scores, classes = tiles[0]
        whole = np.column_stack((boxes, scores)), classes
        merged = recipe['merge_tiles'](tiles, width, height)
        for rows, (dets, own_labels) in zip(found.values(), (whole, merged)):
            dets[:, 2:4] -= dets[:, :2]
            rows += zip([entry['id']] * len(dets), categories[own_labels], dets[:, :4], dets[:, 4])
    table('YOLOX-Nano on 209 COCO images', 'Views', 'mAP')
    for name, rows in found.items():
        row(name, f'{coco_map(truth, *zip(*rows)).mean_ap:.4f}')


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('methods', nargs='*', metavar='METHOD', help=', '.join(METHODS))
    with in_assets(), tempfile.TemporaryDirectory() as folder:
        for method in parser.parse_args().methods or USUAL:
            if method == 'tiles':
                measure_tiles()
                continue
            table(method, 'Model', 'One view', *(f'With its mirror, {name}' for name in MERGES))
            for name in MODELS:
                measure_views(name, method, folder)
            measure_ensemble(folder)


if __name__ == '__main__':
    main()
