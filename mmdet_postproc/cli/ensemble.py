"""Fuse the COCO result files of several models into one."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ..coco_files import Catalog, Results, Truth, read_results, read_truth, write_results
from ..coco_map import coco_map, import_extra
from ..core.options import Classes, HeadTraits, Stages, parse_nms, parse_stages, values
from ..core.options.nms import METHODS
from ..ensemble.fusion import fuse_results
from ..errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add('results', nargs='+', type=Path, metavar='RESULTS.json')
    add('--out', required=True, type=Path, help='the fused result file')
    add('--weights', nargs='+', type=float, metavar='W', help='one for each file (default: all 1)')
    add('--ann', type=Path, metavar='GT.json', help='print the mAP of each file and of the result')
    add('--method', choices=METHODS, default='wbf', help='default: wbf')
    add('--iou-thr', type=float, help='default: 0.55 for wbf and nms, 0.3 for soft_nms')
    add('--conf-type', help="how wbf scores a fused box (default: 'avg')")
    add(
        '--set',
        nargs='+',
        action='extend',
        default=[],
        type=_setting,
        metavar='KEY=VALUE',
        help='more keys of the method, as in test_cfg.nms: method=gaussian class_agnostic=true',
    )
    add('--skip-box-thr', type=float, default=0.0, help='first drop the inputs that score lower')
    add('--conf-thr', type=float, help='drop the results that score lower')
    add('--max-per-class', type=int, help='in each image (default: no limit)')
    add('--max-per-img', type=int, help='default: no limit')


def _setting(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition('=')
    if not equals:
        raise argparse.ArgumentTypeError(f'{text!r} is not KEY=VALUE')
    try:
        return key, json.loads(value.lower())
    except ValueError:
        return key, value


def run(args: argparse.Namespace) -> int:
    weights = values.weights('--weights', args.weights, len(args.results))
    min_score = values.fraction('--skip-box-thr', args.skip_box_thr)
    _stages(args, 1)  # bad options fail before any file is read
    _check_output(args.out, [*args.results, *filter(None, [args.ann])])

    catalog, truth = Catalog(), None
    if args.ann:
        import_extra('faster_coco_eval')
        truth = read_truth(args.ann)
        catalog = truth.catalog
    models = []
    for path in tqdm(args.results, desc='Reading', unit=' files', delay=1, leave=False):
        models.append(read_results(path, catalog))
        if truth is not None:
            truth.check(path, models[-1])
    stages = _stages(args, max(len(catalog.categories.spellings), 1))
    fused = fuse_results(models, weights, stages, min_score)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    write_results(args.out, fused, catalog)

    width = max(len(str(path)) for path in (*args.results, args.out))
    print(f'{"":{width}}  detections' + '     mAP    AP50' * (truth is not None))
    for path, results in zip((*args.results, args.out), (*models, fused)):
        line = f'{path!s:{width}}  {len(results.scores):>10,}'
        if truth is not None:
            line += '{:8.4f}{:8.4f}'.format(*_score(results, truth))
        print(line, flush=True)
    return 0


def _stages(args: argparse.Namespace, classes: int) -> Stages:
    nms: dict[str, Any] = dict(
        type=args.method, iou_threshold=args.iou_thr, conf_type=args.conf_type
    )
    if args.method == 'nms' and args.iou_thr is None:
        nms['iou_threshold'] = METHODS['wbf']['iou_threshold']
    nms = {**{key: value for key, value in nms.items() if value is not None}, **dict(args.set)}
    parse_nms('--set', nms, Classes(None))  # categories have ids, not indices: no per-class lists
    postproc = dict(conf_thr=args.conf_thr, max_per_class=args.max_per_class)
    cfg = dict(nms=nms, max_per_img=args.max_per_img, postproc=postproc)
    return parse_stages(cfg, HeadTraits(has_factor=False, num_classes=classes), 'ensemble')


def _check_output(out: Path, inputs: list[Path]) -> None:
    if out.exists() and not out.is_file():
        raise InputError(f'{out}: --out must be a regular file')
    for path in inputs:
        if out.exists() and out.samefile(path):
            raise InputError(f'{out}: --out would overwrite the input {path}')


def _score(results: Results, truth: Truth) -> tuple[float, float]:
    finite = np.isfinite(results.boxes).all(1) & np.isfinite(results.scores)
    images, categories, boxes, scores, _ = results.take(finite)
    ids = truth.catalog.images.spelled(images), truth.catalog.categories.spelled(categories)
    try:
        return coco_map(truth.as_coco(), *ids, boxes, scores)
    except InputError as error:
        raise InputError(f'{truth.path}: {error}') from None
