"""One interface to the installed mmdet, for all its major versions.

``NAME`` is ``'mmdet2'`` or ``'mmdet3'``, the config format that is expected. ``POSTPROCESS_METHOD``
names the dense head's method that turns a batch of network outputs into detections. The functions
and ``Split`` are documented in ``calls``. Those that differ between versions are in ``mmdet2`` and
``mmdet3``.

mmdet prints progress bars and logs. Wrap the calls in :func:`quiet` to hide them.
"""

from __future__ import annotations

import argparse
import importlib
from typing import TYPE_CHECKING, Any

from .common import Evaluation, Prediction, quiet

if TYPE_CHECKING:
    from .calls import (
        NAME,
        POSTPROCESS_METHOD,
        Config,
        ConfigDict,
        Split,
        build_detector,
        class_names,
        coco_test_options,
        declared_names,
        head_site,
        head_sites,
        is_pure_python,
        load_config,
        plain,
        predict_tensor,
        run_test,
        to_plugin,
        with_val_split,
    )

__all__ = [
    'NAME',
    'POSTPROCESS_METHOD',
    'Config',
    'ConfigDict',
    'Evaluation',
    'Prediction',
    'Split',
    'add_cfg_options',
    'build_detector',
    'class_names',
    'coco_test_options',
    'declared_names',
    'head_site',
    'head_sites',
    'is_pure_python',
    'load_config',
    'plain',
    'predict_tensor',
    'quiet',
    'run_test',
    'to_plugin',
    'with_val_split',
]


def __getattr__(name: str) -> Any:
    """mmdet is imported on first use, so that the command line can be built without it."""
    if name not in __all__:
        raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
    return getattr(importlib.import_module('.calls', __name__), name)


def add_cfg_options(parser: argparse._ActionsContainer) -> None:
    """Add mmdet's ``--cfg-options`` to a command. It is parsed into ``args.cfg_options``."""
    parser.add_argument(
        '--cfg-options',
        nargs='+',
        action=_CfgOptions,
        default={},
        metavar='KEY=VALUE',
        help="change settings of the config, as in mmdet's tools/test.py",
    )


class _CfgOptions(argparse.Action):
    """mmdet's ``DictAction``, imported on first use. Repeated options are merged."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option: str | None = None,
    ) -> None:
        for value in values:
            if '=' not in value:
                parser.error(f'{option} takes KEY=VALUE, not {value!r}')
        from .calls import backend

        earlier = getattr(namespace, self.dest)
        backend.DictAction(self.option_strings, self.dest)(parser, namespace, values)
        setattr(namespace, self.dest, {**earlier, **getattr(namespace, self.dest)})
