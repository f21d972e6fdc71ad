"""Find the best post-processing for a detector, from one pass of its network."""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path

from .. import runtime
from ..tuning import Plan, steps, tune
from ..tuning.plan import OBJECTIVES, REFINEMENTS
from ..tuning.report.outputs import NAMES
from ..tuning.report.summary import summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add('config', help='a stock config or a plugin config')
    add('checkpoint')
    add('--work-dir', type=Path, required=True, help='for the stored candidates and the results')
    add('--objective', choices=OBJECTIVES, default=Plan.objective, help='default: %(default)s')
    add('--split', choices=('val', 'test'), default='val', help='default: %(default)s')
    for option, what in (('--conf-thr', ''), ('--nms-iou', '; for map, 0.3 0.7 0.1')):
        add(
            option,
            nargs=3,
            type=float,
            metavar=('START', 'STOP', 'STEP'),
            help=f'an axis of the grid (default: 0.25 0.95 0.05{what})',
        )
    add('--refine', choices=REFINEMENTS, help='the last step to run (default: caps)')
    add(
        '--min-objects',
        type=int,
        metavar='N',
        help='a class with fewer keeps the global threshold (default: 20)',
    )
    add('--precision', type=float, help='the target of recall-at-precision (default: 0.9)')
    add('--folds', type=int, default=Plan.folds, help='for cross-validation (default: %(default)s)')
    add('--seed', type=int, default=Plan.seed, help='for the folds and the bootstrap')
    add('--launcher', choices=('none', 'pytorch'), default='none', help='pytorch under torchrun')
    runtime.add_cfg_options(parser)


def run(args: argparse.Namespace) -> int:
    options = {field.name: getattr(args, field.name) for field in dataclasses.fields(Plan)}
    for axis in ('conf_thr', 'nms_iou'):
        if options[axis] is not None:
            start, stop, step = options[axis]
            options[axis] = steps(start, stop, step, key=f'--{axis}'.replace('_', '-'))
    result = tune(
        args.config,
        args.checkpoint,
        args.work_dir,
        Plan(**options),
        split=args.split,
        cfg_options=args.cfg_options,
        launcher=args.launcher,
    )
    if result is not None:
        print(f'\n{summary(result)}\n\nIn {args.work_dir}: {", ".join(NAMES)}')
    return 0
