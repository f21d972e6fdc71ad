"""Fuse the COCO result files of several models into one."""

from __future__ import annotations

import argparse
import itertools
import json
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .. import coco_files
from ..coco_files import AnnotationFile, Catalog, Conventions, ResultFile, Results
from ..core.config import values
from ..core.config.per_class import Classes
from ..core.config.traits import HeadTraits
from ..core.stages.order import Stages
from ..core.stages.suppression.config import METHODS, parse_nms
from ..ensemble import summary
from ..ensemble.coverage import coverage
from ..ensemble.fit import fit
from ..ensemble.fit_file import load_fit, save_fit
from ..ensemble.fusion import Ensemble, Member
from ..errors import InputError
from ..files import require_safe_output
from . import result_options

#: At a lower IoU, a weak model's boxes are fused with a strong model's and degrade them.
_MATCHED_IOU = 0.75


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add('results', nargs='+', type=Path, metavar='RESULTS.json')
    add('--out', required=True, type=Path, help='the fused result file')
    add('--ann', type=Path, metavar='GT.json', help='print the mAP of each file and of the result')
    weigh = parser.add_mutually_exclusive_group().add_argument
    weigh(
        '--weights', nargs='+', type=float, metavar='W', help='one for each file (default: all 1)'
    )
    weigh(
        '--save-fit',
        type=Path,
        metavar='FIT.json',
        help="fit each file's calibration and weight to --ann, use them, and write them here",
    )
    weigh('--load-fit', type=Path, metavar='FIT.json', help='use a fit; this needs no labels')
    add('--method', choices=METHODS, default='wbf', help='default: wbf')
    add('--iou-thr', type=float, help='default: 0.75; 0.3 for soft_nms, 0.55 for the others')
    add('--conf-type', help="how wbf scores a fused box (default: 'matched_avg')")
    add(
        '--set',
        nargs='+',
        action='extend',
        default=[],
        type=_setting,
        metavar='KEY=VALUE',
        help='more keys of the method, as in test_cfg.nms: method=gaussian class_agnostic=true',
    )
    add('--skip-box-thr', type=float, default=0.0, help='drop inputs with a lower score')
    add('--conf-thr', type=float, help='drop fused boxes with a lower score')
    add('--max-per-class', type=int, help='in each image (default: no limit)')
    add('--max-per-img', type=int, help='default: no limit')
    reading = parser.add_argument_group('reading the files')
    result_options.add_conventions(reading, several_files=True)
    result_options.add_image_options(reading)


def _setting(text: str) -> tuple[str, object]:
    key, equals, value = text.partition('=')
    if not equals:
        raise argparse.ArgumentTypeError(f'{text!r} is not KEY=VALUE')
    try:
        return key, json.loads(value.lower())
    except ValueError:
        return key, value


def run(args: argparse.Namespace) -> int:
    # Bad options fail before any result file is read.
    paths, min_score = args.results, values.fraction('--skip-box-thr', args.skip_box_thr)
    members = list(map(Member, values.weights('--weights', args.weights, len(paths))))
    _stages(args, 1)
    options = dict(_nms(args), skip_box_thr=min_score)
    saved = args.load_fit and load_fit(args.load_fit, len(paths), options)
    if args.save_fit and not args.ann:
        raise InputError('--save-fit needs the labels of these images: give --ann')
    _check_outputs(args)
    conventions = result_options.conventions(args, len(paths))

    truth = coco_files.read_truth(args.ann) if args.ann else None
    catalog = truth.catalog if truth else Catalog()
    models, warnings = _read(paths, conventions, catalog, truth)
    images = truth.image_count if truth else len(catalog.images.spellings)
    covered = coverage(paths, models, images, args.missing_images)
    stages = _stages(args, max(len(catalog.categories.spellings), 1))
    is_fitted = bool(args.save_fit or saved)
    ensemble = Ensemble(models, covered.was_run, stages, min_score, is_fitted)
    fitted = fit(ensemble, truth) if truth and args.save_fit else None
    if fitted:
        members = fitted.selected.members
        save_fit(args.save_fit, members, paths, models, options)
    elif saved:
        saved.check_order(paths, models)
        members = saved.members
    fused = ensemble.results(members)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    coco_files.write_results(args.out, fused, catalog)

    for line in itertools.chain(
        summary.table([*paths, args.out], [*models, fused], members, images, truth, bool(fitted)),
        summary.gaps(paths, covered),
        (f'{warning}.' for warning in warnings),
        summary.held_out(fitted, args.save_fit) if fitted else (),
    ):
        print(line, flush=True)
    return 0


def _read(
    paths: list[Path],
    conventions: list[Conventions],
    catalog: Catalog,
    truth: AnnotationFile | None,
) -> tuple[list[Results], list[str]]:
    """The files' detections, and warnings if the files seem not to match."""
    files, warnings = [], []
    progress = tqdm(paths, desc='Reading', unit=' files', delay=1, leave=False)
    for path, convention in zip(progress, conventions):
        files.append(
            ResultFile(path, coco_files.read_results(path, catalog, convention), convention)
        )
        if truth is not None:
            warnings += coco_files.check_against_truth(files[-1], truth)
    for earlier, later in itertools.combinations(files if truth is None else (), 2):
        warnings += coco_files.check_against_results(later, earlier, catalog)
        coco_files.check_against_results(earlier, later, catalog)  # for its box format
    return [file.results for file in files], warnings


def _nms(args: argparse.Namespace) -> dict[str, Any]:
    nms = dict(type=args.method, iou_threshold=args.iou_thr, conf_type=args.conf_type)
    nms = {**{key: value for key, value in nms.items() if value is not None}, **dict(args.set)}
    if 'iou_thr' not in nms:
        if nms['type'] == 'wbf' and nms.get('conf_type') in (None, 'matched_avg'):
            nms.update(
                conf_type='matched_avg', iou_threshold=nms.get('iou_threshold', _MATCHED_IOU)
            )
        elif nms['type'] == 'nms':
            nms.setdefault('iou_threshold', METHODS['wbf']['iou_threshold'])
    return nms


def _stages(args: argparse.Namespace, classes: int) -> Stages:
    nms = _nms(args)
    parse_nms('--set', nms, Classes(None))  # categories have ids, not indices: no per-class lists
    postproc = dict(conf_thr=args.conf_thr, max_per_class=args.max_per_class)
    cfg = dict(nms=nms, max_per_img=args.max_per_img, postproc=postproc)
    return Stages.parse(cfg, HeadTraits(has_factor=False, num_classes=classes), 'ensemble')


def _check_outputs(args: argparse.Namespace) -> None:
    inputs = [*args.results, *filter(None, [args.ann, args.load_fit])]
    if args.save_fit and args.save_fit.resolve() == args.out.resolve():
        raise InputError(f'{args.out}: --out and --save-fit must be different files')
    for option, out in (('--out', args.out), ('--save-fit', args.save_fit)):
        if out:
            require_safe_output(option, out, inputs)
