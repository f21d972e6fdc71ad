"""The ``mmdet-postproc`` command.

Each subcommand is a module with ``add_arguments(parser)`` and ``run(args) -> int``. The first
line of its docstring is its help. It imports mmdet and the optional libraries inside ``run``, so
that the other commands work without them.
"""

from __future__ import annotations

import argparse
import gc
import importlib
import sys
from collections.abc import Sequence

from .. import __version__
from ..errors import InputError

COMMANDS = ('demo', 'check', 'tune', 'apply', 'ensemble', 'export')


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand.

    Args:
        argv: The arguments without the program name. Defaults to ``sys.argv[1:]``.

    Returns:
        The exit status: 0 on success, 1 for an error in the input, 130 if interrupted.
    """
    # With torch and mmdet loaded, a full garbage collection takes half a second. Compiling the
    # kernels or reading a result file would trigger many of them.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    parser = argparse.ArgumentParser(
        prog='mmdet-postproc', description='Fast, tunable post-processing for mmdetection.'
    )
    parser.add_argument('--version', action='version', version=__version__)
    commands = parser.add_subparsers(dest='command', required=True)
    for name in COMMANDS:
        module = importlib.import_module(f'.{name}', __name__)
        summary = str(module.__doc__).splitlines()[0]
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        return args.run(args)
    except (InputError, OSError, ImportError) as error:
        print(f'mmdet-postproc {args.command}: {error}', file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
