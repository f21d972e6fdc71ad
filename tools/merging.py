"""Measure test-time augmentation and ensembles on the BCCD test split, through tools/test.py.

    MMDET_POSTPROC_ASSETS=FOLDER python tools/merging.py [METHOD ...]

Needs mmdet 3. A method is a row of tools/methods.py. An ensemble's fit is made on the val split.
"""

from __future__ import annotations

import argparse
import tempfile

from bench.real import in_assets, load, run_test_py
from bench.timing import row, table
from methods import METHODS, MODELS, configured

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('methods', nargs='*', metavar='METHOD', help=', '.join(METHODS))
    with in_assets(), tempfile.TemporaryDirectory() as folder:
        for method in parser.parse_args().methods or USUAL:
            table(method, 'Model', 'One view', *(f'With its mirror, {name}' for name in MERGES))
            for name in MODELS:
                measure_views(name, method, folder)
            measure_ensemble(folder)


if __name__ == '__main__':
    main()
