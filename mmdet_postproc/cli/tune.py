"""Find the best post-processing for a detector, from one pass of its network or a results file."""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path

from .. import runtime
from ..errors import OptionError
from ..tuning import Plan, TuningResult, steps, tune, tune_results
from ..tuning.plan import OBJECTIVES, REFINEMENTS, THRESHOLD_OBJECTIVES
from ..tuning.report.summary import summary
from ..tuning.work_dir import OUTPUTS
from . import result_options

_FOR_A_NETWORK = ('config', 'checkpoint', 'split', 'store', 'launcher', 'cfg_options')
_FOR_A_FILE = (
    *('results', 'ann', 'images'),
    *('category_map', 'box_format', 'match_by_stem', 'missing_images'),
)
_USAGE = 'give CONFIG and CHECKPOINT, or --results and --ann'


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--work-dir', type=Path, required=True, help='for the store and results')

    network = parser.add_argument_group('from a network')
    add = network.add_argument
    add('config', nargs='?', metavar='CONFIG', help='a stock config or a plugin config')
    add('checkpoint', nargs='?', metavar='CHECKPOINT')
    add('--split', choices=('val', 'test'), help='default: val')
    add('--store', type=Path, metavar='DIR', help="read the candidates from another run's folder")
    add('--launcher', choices=('none', 'pytorch'), help='pytorch under torchrun')
    runtime.add_cfg_options(network)

    file = parser.add_argument_group('from a COCO results file, without mmdet')
    add = file.add_argument
    add('--results', type=Path, metavar='RESULTS.json')
    add('--ann', type=Path, metavar='GT.json')
    add('--images', type=Path, metavar='DIR', help="the image files, for the report's pictures")
    result_options.add_conventions(file)
    result_options.add_image_options(file)

    add = parser.add_argument_group('the search').add_argument
    add('--objective', choices=OBJECTIVES, default=Plan.objective, help='default: %(default)s')
    add(
        '--operating-point',
        choices=THRESHOLD_OBJECTIVES,
        help='for map: the objective of the thresholds on top of it (default: f1)',
    )
    add(
        '--beta',
        type=float,
        metavar='B',
        help='for f1: optimise F-beta, in which recall counts B times as much as precision',
    )
    add('--precision', type=float, help='the target of recall-at-precision (default: 0.9)')
    add(
        '--each-class',
        nargs='*',
        type=_target,
        metavar='NAME=TARGET',
        help='a minimum precision for the named classes, such as person=0.85; for '
        'recall-at-precision, the other classes must reach --precision',
    )
    add('--keep-classes', nargs='+', metavar='NAME', help='detect and score only these classes')
    add(
        '--merge-classes',
        nargs='+',
        type=_merge,
        metavar='TARGET=NAME,...',
        help='report some classes as another, such as car=truck,bus',
    )
    for option, value, description in (
        ('--calibrate', True, 'fit a score calibration (the default for map and --results)'),
        ('--no-calibrate', False, 'do not fit one'),
    ):
        add(option, dest='calibrate', action='store_const', const=value, help=description)
    for option, default in (
        ('--conf-thr', "across the detector's scores"),
        ('--nms-iou', '0.1 0.8 0.05; for map, 0.3 0.7 0.1'),
    ):
        add(
            option,
            nargs=3,
            type=float,
            metavar=('START', 'STOP', 'STEP'),
            help=f'an axis of the grid (default: {default})',
        )
    add('--refine', choices=REFINEMENTS, help='the last step to run (default: caps)')
    add(
        '--min-objects',
        type=int,
        metavar='N',
        help='a class with fewer objects gets no independent threshold or cap (default: 20)',
    )
    add('--exportable', action='store_true', help='search only settings that export supports')
    add('--folds', type=int, default=Plan.folds, help='for cross-validation (default: %(default)s)')
    add('--seed', type=int, default=Plan.seed, help='for the folds and the bootstrap')


def _target(text: str) -> tuple[str, float]:
    name, _, target = text.rpartition('=')
    if not (name and target.replace('.', '', 1).isdecimal()):
        raise argparse.ArgumentTypeError(f'give NAME=TARGET, such as person=0.95, not {text!r}')
    return name, float(target)


def _merge(text: str) -> tuple[str, list[str]]:
    target, _, members = text.partition('=')
    if not (target and members):
        raise argparse.ArgumentTypeError(f'expected TARGET=NAME,... as in car=truck,bus: {text!r}')
    return target.strip(), [name.strip() for name in members.split(',')]


def run(args: argparse.Namespace) -> int:
    result = _tune(args)
    if result is not None:
        written = [name for name in OUTPUTS if (args.work_dir / name).exists()]
        print(f'\n{summary(result)}\n\nIn {args.work_dir}: {", ".join(written)}')
        print('report.html has the steps of the search, pictures, and curves for each class.')
    return 0


def _tune(args: argparse.Namespace) -> TuningResult | None:
    network, file = (
        {name: getattr(args, name) for name in names if getattr(args, name)}
        for names in (_FOR_A_NETWORK, _FOR_A_FILE)
    )
    if network and file:
        raise OptionError(f'{min(network)} and {min(file)} cannot be combined: {_USAGE}')
    if args.results and args.ann:
        file.update(result_options.conventions(args)[0]._asdict())
        return tune_results(**file, work_dir=args.work_dir, plan=_plan(args))
    if args.config and args.checkpoint:
        return tune(**network, work_dir=args.work_dir, plan=_plan(args))
    raise OptionError(_USAGE)


def _plan(args: argparse.Namespace) -> Plan:
    options = {field.name: getattr(args, field.name) for field in dataclasses.fields(Plan)}
    for axis in ('conf_thr', 'nms_iou'):
        if options[axis] is not None:
            start, stop, step = options[axis]
            options[axis] = steps(start, stop, step, key=f'--{axis}'.replace('_', '-'))
    if args.each_class is not None:
        options['each_class'] = dict(args.each_class) or True
    if args.merge_classes is not None:
        options['merge_classes'] = {}
        for target, members in args.merge_classes:
            options['merge_classes'].setdefault(target, []).extend(members)
    return Plan(**options)
