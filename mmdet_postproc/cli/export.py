"""Write a detector and all its post-processing as one ONNX graph, and check it."""

from __future__ import annotations

import argparse
from pathlib import Path

from .. import runtime


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add('config', help='a stock config or a plugin config')
    add('checkpoint')
    add('--out', type=Path, required=True, metavar='FILE', help='the ONNX file to write')
    add(
        '--images',
        type=Path,
        nargs='+',
        metavar='FILE',
        help='images with objects, to check the graph on (default: four of the test split)',
    )
    add('--size', type=int, nargs=2, metavar=('HEIGHT', 'WIDTH'), help="fix the input's size")
    add('--batch', type=int, metavar='N', help='fix the number of images in a batch')
    add('--opset', type=int, help='from 11 (default: 16, or 13 on torch 1)')
    runtime.add_cfg_options(parser)


def run(args: argparse.Namespace) -> int:
    from ..export.api import export
    from ..export.verify import table

    with runtime.quiet():
        comparisons = export(
            args.config,
            args.checkpoint,
            args.out,
            images=args.images,
            size=args.size,
            batch=args.batch,
            opset=args.opset,
            cfg_options=args.cfg_options,
        )
    print(f'{table(comparisons)}\n\nONNX Runtime agrees with PyTorch. Wrote {args.out}')
    return 0
