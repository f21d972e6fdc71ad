"""Drive the installed mmdet through calls that are the same on every major version.

``NAME``
    ``'mmdet2'`` or ``'mmdet3'``, the dialect that a config must be written in.
``POSTPROCESS_METHOD``
    The dense head's method that turns a batch of network outputs into detections.
``add_cfg_options(parser)``
    Gives a command mmdet's ``--cfg-options``, as the dict ``args.cfg_options``.
``load_config(path, options=None)``, ``to_plugin(config)``
    Read a config, and make a copy of it whose head is the plugin's.
``head_sites(config)``, ``head_site(config)``
    Where the config keeps its heads and their ``test_cfg``; and the one that has the last word.
``is_pure_python(config)``
    Whether it is in mmengine's style that imports classes, which cannot have a ``_base_``.
``plain(config)``
    A copy of the settings in built-in dicts.
``coco_test_options(annotations, images, classes)``
    The options that point a config's test split at a data set in COCO format.
``with_val_split(settings, other)``
    Plain settings that validate on the test split of the ``other`` ones.
``build_detector(config, checkpoint=None)``
    The detector on the CPU, in evaluation mode.
``declared_names(config, split)``, ``class_names(data_set, detector, head)``
    The data set's class names, and those on which it, the checkpoint and the head agree.
``predict_tensor(detector, image, classes)``
    One prediction on a prepared image of the shape (1, 3, H, W). A detector that needs them gets
    one proposal, or the classes as its prompt.
``run_test(config, detector)``
    mmdet's own test loop over the test split, as an :class:`Evaluation`.
``Split(config, name)``
    The ``'val'`` or ``'test'`` split: its ground truth, and predictions for any of its images.

mmdet prints as it works. Wrap the calls in :func:`quiet` to keep that from the user.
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
    parser.add_argument(
        '--cfg-options',
        nargs='+',
        action=_CfgOptions,
        default={},
        metavar='KEY=VALUE',
        help="change settings of the config, as in mmdet's tools/test.py",
    )


class _CfgOptions(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
        for value in values:
            if '=' not in value:
                parser.error(f'{option} takes KEY=VALUE, not {value!r}')
        from .calls import backend

        earlier = getattr(namespace, self.dest)
        backend.DictAction(self.option_strings, self.dest)(parser, namespace, values)
        setattr(namespace, self.dest, {**earlier, **getattr(namespace, self.dest)})
