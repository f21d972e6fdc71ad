"""Give a COCO results file the settings that tune --results found on another."""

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
    add('--operating-point', action='store_true', help='after --objective map: the thresholds too')
    group = parser.add_argument_group('if the file is to be read otherwise than the tuned one')
    result_options.add_conventions(group)


def run(args: argparse.Namespace) -> int:
    (own,) = result_options.conventions(args)
    keys = dict(category_map=own.category_map, box_format=own.box_format)
    done = apply(args.work_dir, args.results, args.out, args.operating_point, **keys)
    print(f'Wrote {done.written:,} of {done.read:,} detections to {args.out}')
    if done.untuned:
        print(f'{done.untuned:,} of them are unchanged: the annotations lacked their categories.')
    return 0
