"""Apply the settings from tune --results to another COCO results file."""

from __future__ import annotations

import argparse
from pathlib import Path

from ..tuning import apply
from . import result_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add('work_dir', type=Path, metavar='DIR', help='the --work-dir of tune --results')
    add('results', type=Path, metavar='RESULTS.json', help='from the same detector')
    add('--out', type=Path, required=True, metavar='OUT.json')
    add(
        '--operating-point',
        action='store_true',
        help='after --objective map: apply the thresholds too',
    )
    group = parser.add_argument_group('if its format differs from that of the tuned file')
    result_options.add_conventions(group)


def run(args: argparse.Namespace) -> int:
    (conventions,) = result_options.conventions(args)
    options = dict(category_map=conventions.category_map, box_format=conventions.box_format)
    counts = apply(args.work_dir, args.results, args.out, args.operating_point, **options)
    print(f'Wrote {counts.written:,} of {counts.read:,} detections to {args.out}')
    if counts.untuned:
        print(f'{counts.untuned:,} of them are unchanged: the annotations lacked their categories.')
    return 0
