"""Give a COCO results file the settings that tune --results found on another."""

from __future__ import annotations

import argparse
from pathlib import Path

from ..tuning import apply


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add('work_dir', type=Path, metavar='DIR', help='the --work-dir of tune --results')
    add('results', type=Path, metavar='RESULTS.json', help='from the same detector')
    add('--out', type=Path, required=True, metavar='OUT.json')
    add('--operating-point', action='store_true', help='after --objective map: the thresholds too')


def run(args: argparse.Namespace) -> int:
    done = apply(args.work_dir, args.results, args.out, args.operating_point)
    print(f'Wrote {done.written:,} of {done.read:,} detections to {args.out}')
    if done.untuned:
        print(f'{done.untuned:,} of them are unchanged: the annotations lacked their categories.')
    return 0
