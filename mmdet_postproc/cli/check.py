"""Build a config's model, predict once, and show whether and how the plugin ran."""

from __future__ import annotations

import argparse

from .. import runtime


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('config', metavar='CONFIG')
    parser.add_argument('checkpoint', metavar='CHECKPOINT', nargs='?')
    runtime.add_cfg_options(parser)


def run(args: argparse.Namespace) -> int:
    from ..check.inspection import inspect
    from ..check.summary import describe

    with runtime.quiet():
        config = runtime.load_config(args.config, args.cfg_options)
        head, captured, names = inspect(config, args.checkpoint)
    print(f'The plugin ran in {head}. Active settings:\n')
    for stage, value in describe(captured, names):
        print(f'  {stage:<15}{value}')
    return 0
