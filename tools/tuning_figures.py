"""The figures of docs/tuning.md: what the tuner's settings do on images that it has not seen.

    MMDET_POSTPROC_ASSETS=... python tools/tuning_figures.py DIR thresholds precision map bccd

The networks run once, and their stores stay in DIR.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Callable

import numpy as np
from bench.timing import row, table

from mmdet_postproc import runtime
from mmdet_postproc.tuning import Plan, Trials, TuningResult, calibration, search, tune
from mmdet_postproc.tuning.collect.shards import Shards
from mmdet_postproc.tuning.score.objectives import F1, MeanAP, precision, recall
from mmdet_postproc.tuning.score.trials import Setting, changed
from mmdet_postproc.tuning.search.calibrate import MIN_RELIABILITY_SCORE

COCO = {'YOLOX-Nano': 'yolox_nano_coco', 'YOLOX as ATSS': 'yolox_nano_as_atss_coco'}
BCCD = {'FCOS': 'fcos_r18_bccd', 'ATSS': 'atss_r18_bccd', 'Faster R-CNN': 'faster_rcnn_r18_bccd'}
PRECISE = 'recall-at-precision'


def collected(folder: Path, model: str, split: str = 'val') -> Trials:
    options = {}
    if model in COCO.values():
        path = 'annotations/instances_val2017_209.json'
        options = {'val_dataloader.dataset.ann_file': path}
        if runtime.NAME == 'mmdet2':
            options = {'data.val.ann_file': f'coco/{path}'}
    files = f'configs/{runtime.NAME}/{model}.py', f'weights/{model}.pth'
    quick, work_dir = Plan(nms_iou=[0.5], refine='grid'), folder / runtime.NAME / model / split
    result = tune(*files, work_dir, quick, split=split, cfg_options=options, progress=False)
    assert result is not None
    return result.trials


def halves(trials: Trials, splits: int) -> Iterator[tuple[Trials, Trials]]:
    images = [image for shard in trials.store for image in shard.images()]
    for seed in range(splits):
        parts = np.array_split(np.random.default_rng(seed).permutation(len(images)), 2)
        stores = (Shards.in_memory([images[i] for i in p], trials.class_names) for p in parts)
        tuning, unseen = (Trials(store, trials.traits, trials.start) for store in stores)
        yield tuning, unseen


def counts(trials: Trials, setting: Setting) -> np.ndarray:
    return trials.counts(trials.outcome(setting))


def f1(trials: Trials, setting: Setting) -> float:
    return 100 * float(F1().merit(counts(trials, setting)))


def mean_ap(trials: Trials, setting: Setting) -> float:
    outcome = trials.outcome(setting, coco=True)
    return 100 * MeanAP().scorer(trials, outcome)(np.ones(trials.images))[0]


def step_scores(result: TuningResult, unseen: Trials) -> list[float]:
    steps = {step.name: step.test_cfg for step in result.steps}
    settings = [steps[name] for name in ('fixed', 'grid', 'single', 'per-class', 'own')]
    return [f1(unseen, setting) for setting in (*settings, result.test_cfg)]


def target_scores(result: TuningResult, unseen: Trials) -> list[float]:
    """Whether the target is met, the precision and the recall: with the margin, and without."""
    scores = []
    for step in (result.chosen, *(step for step in result.steps if step.name == 'no-margin')):
        total = counts(unseen, step.test_cfg).sum(0)
        scores += [
            precision(total) >= result.plan.precision_target,
            precision(total),
            recall(total),
        ]
    return [float(score) for score in scores]


def map_scores(result: TuningResult, unseen: Trials) -> list[float]:
    """Stock and tuned: mAP, F1 at 0.3 and the calibration error.

    Then the operating point's F1, and the tuned mAP without ``box_correction``.
    """
    assert result.operating_point is not None
    sides = []
    for setting in (unseen.start, result.test_cfg):
        evaluated = unseen.outcome(changed(setting, conf_thr=MIN_RELIABILITY_SCORE)).evaluated()
        error = calibration.reliability(evaluated.scores, evaluated.ious > 0).error
        sides.append((mean_ap(unseen, setting), f1(unseen, changed(setting, conf_thr=0.3)), error))
    uncorrected = mean_ap(unseen, changed(result.test_cfg, box_correction=None))
    return [*np.ravel(sides, 'F'), f1(unseen, result.operating_point.test_cfg), uncorrected]


KINDS: dict[str, tuple[Plan, Callable[[TuningResult, Trials], list[float]], tuple[str, ...]]] = {
    'thresholds': (
        Plan(),
        step_scores,
        ('0.3', 'Grid', 'Single', 'Per class, shrinkage', 'Per class, independent', 'tuned.py'),
    ),
    'precision': (
        Plan(PRECISE),
        target_scores,
        ('Met', 'Precision', 'Recall', 'No margin: met', 'precision', 'recall'),
    ),
    'map': (
        Plan('map'),
        map_scores,
        (
            *('mAP, stock', 'tuned', 'F1 at 0.3, stock', 'tuned', 'Error, stock', 'tuned'),
            *('F1, point', 'mAP, uncorrected'),
        ),
    ),
}


def show(name: str, scores: Iterable[float]) -> None:
    row(name, *(f'{score:.2f}' if score > 1 else f'{score:.3f}' for score in scores))


def on_coco(folder: Path, kind: str, splits: int, models: list[str]) -> None:
    plan, scores, columns = KINDS[kind]
    table(f'{kind}: the mean over {splits} random halvings of 209 COCO images', 'Model', *columns)
    for name in models:
        pairs = halves(collected(folder, COCO[name]), splits)
        show(name, np.mean([scores(search(tuning, plan), unseen) for tuning, unseen in pairs], 0))


def on_bccd(folder: Path) -> None:
    pairs = {n: [collected(folder, m, split) for split in ('val', 'test')] for n, m in BCCD.items()}
    for kind, (plan, scores, columns) in KINDS.items():
        table(f'{kind}: BCCD, from val to test', 'Model', *columns)
        for name, (tuning, unseen) in pairs.items():
            show(name, scores(search(tuning, plan), unseen))
    table('each class at 0.8: BCCD, from val to test', 'Class', 'Met', 'Precision', 'Recall')
    for name, (tuning, unseen) in pairs.items():
        result = search(tuning, Plan(PRECISE, precision=0.8, each_class=True))
        for status, class_counts in zip(result.precision_targets, counts(unseen, result.test_cfg)):
            show(
                f'{name} {status.class_name}',
                (status.is_met, precision(class_counts), recall(class_counts)),
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument('folder', type=Path)
    parser.add_argument('kinds', nargs='+', choices=[*KINDS, 'bccd'])
    parser.add_argument('--splits', type=int, default=20)
    parser.add_argument('--models', nargs='+', choices=COCO, default=list(COCO))
    args = parser.parse_args()
    folder = args.folder.resolve()
    os.chdir(os.environ['MMDET_POSTPROC_ASSETS'])
    for kind in args.kinds:
        if kind == 'bccd':
            on_bccd(folder)
        else:
            on_coco(folder, kind, args.splits, args.models)


if __name__ == '__main__':
    main()
