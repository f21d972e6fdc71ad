"""The functions that ``runtime`` exports, implemented on the backend for the installed mmdet."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..errors import InputError
from ..heads import install  # noqa: F401  (registers the twins)
from ..heads.hooks import BATCH
from ..stack import MMDET2
from .common import Prediction, as_input_error
from .names import agreed_names
from .sites import HEAD_KEYS, Site, at, detectors, twin_types

if MMDET2:
    from . import mmdet2 as backend
else:
    from . import mmdet3 as backend  # type: ignore[no-redef]

if TYPE_CHECKING:
    from mmengine import Config  # mmcv's class on mmdet 2 has the same interface
else:
    Config = backend.Config

NAME = backend.NAME
POSTPROCESS_METHOD = BATCH
is_pure_python = backend.is_pure_python
coco_test_options = backend.coco_test_options
plain = backend.plain
with_val_split = backend.with_val_split
predict_tensor = backend.predict_tensor
ConfigDict = backend.ConfigDict
run_test = backend.run_test

PLUGIN = 'mmdet_postproc'


def load_config(path: str | Path, options: Mapping[str, object] | None = None) -> Config:
    """Read a config and import its ``custom_imports``.

    Args:
        path: The config file.
        options: Overrides by dotted key, as in ``--cfg-options``.

    Returns:
        mmdet's ``Config``.
    """
    with as_input_error(f'cannot read the config {path}'):
        config = backend.read_config(str(path))
        config.merge_from_dict(dict(options or {}))
    return config


def imported_modules(config: Config | Mapping[str, Any]) -> list[str]:
    """The modules in a config's ``custom_imports``, which may be one name or a list."""
    imports = (config.get('custom_imports') or {}).get('imports') or []
    return [imports] if isinstance(imports, str) else list(imports)


def head_sites(config: Config) -> list[Site]:
    """The heads of the outermost detector. The first one produces the final detections."""
    settings = backend.plain(config)
    for detector in detectors(settings.get('model')):
        heads = {key: at(settings, detector).get(key) for key in HEAD_KEYS}
        keys = [key for key, head in heads.items() if isinstance(head, dict) and 'type' in head]
        if keys:
            return [_site(config, settings, detector, key) for key in keys]
    raise InputError('the config has no model.bbox_head or roi_head, even in a nested detector')


def _site(config: Config, settings: Mapping[str, Any], detector: tuple[str, ...], key: str) -> Site:
    head_keys = (*detector, key)
    parts = [at(settings, head_keys[: depth + 1]) for depth in range(len(head_keys))]
    name, scopes = parts[-1]['type'], [part['_scope_'] for part in parts if '_scope_' in part]
    with as_input_error(f'cannot find the head {name!r}'):
        backend.enter_scope(config)
        cls = backend.find_class(name, *scopes[-1:]) if isinstance(name, str) else name
    if cls is None:
        raise InputError(f'the head {name!r} is not registered: check custom_imports')
    return Site(detector, key, name, cls)


def head_site(config: Config) -> Site:
    """The location in the config of the head that produces the final detections."""
    return head_sites(config)[0]


def to_plugin(config: Config) -> Config:
    """Convert a config to use the plugin.

    Args:
        config: A stock or plugin config. It is not modified.

    Returns:
        A copy that imports the plugin, with stock heads replaced by their twins and ``DetTTAModel``
        by ``PostProcTTAModel``. A head that already has the mixin is kept.

    Raises:
        InputError: If the head has neither a twin nor the mixin.
    """
    settings, sites = backend.plain(config), head_sites(config)
    site = sites[0]
    for replaced, twin in twin_types(sites).items():
        at(settings, replaced.head)['type'] = twin

    nms = functools.reduce(lambda part, key: part.get(key) or {}, (*site.test_cfg, 'nms'), settings)
    if isinstance(nms, dict) and str(nms.get('type')).startswith('mmcv.ops.'):
        nms['type'] = nms['type'].rpartition('.')[2]  # a pure-Python config's `type=nms`

    tta_model = settings.get('tta_model') or {}
    if str(tta_model.get('type')).rpartition('.')[2] == 'DetTTAModel':  # it rejects some options
        tta_model['type'] = 'PostProcTTAModel'

    custom = settings.get('custom_imports') or dict(allow_failed_imports=False)
    imports = imported_modules(settings)
    if PLUGIN not in imports:
        imports.append(PLUGIN)
    settings['custom_imports'] = {**custom, 'imports': imports}
    return backend.Config(settings, cfg_text=config.text)


def build_detector(config: Config, checkpoint: str | Path | None = None) -> nn.Module:
    """Build a config's model on the CPU, in evaluation mode.

    Args:
        config: From :func:`load_config`.
        checkpoint: The weights to load. Without it the model is untrained.

    Returns:
        The model.
    """
    with as_input_error('cannot build the detector'):
        backend.enter_scope(config)
        detector = backend.build_model(config)
    if checkpoint is not None:
        _load_weights(detector, str(checkpoint))
    return detector.eval()


def _load_weights(detector: nn.Module, checkpoint: str) -> None:
    """Load a checkpoint. Extra entries (such as EMA weights) are ignored; missing ones raise."""
    with as_input_error(f'cannot load the checkpoint {checkpoint}'):
        content = backend.CheckpointLoader.load_checkpoint(checkpoint, map_location='cpu')
        stored = content.get('state_dict', content)
        weights = type(stored)((re.sub(r'^module\.', '', k), v) for k, v in stored.items())
        if hasattr(stored, '_metadata'):  # layer versions, used to rename old keys
            weights._metadata = stored._metadata
        detector.checkpoint_classes = backend.checkpoint_names(content.get('meta') or {})
        missing = set(detector.load_state_dict(weights, strict=False).missing_keys)
    unset = [name for name, _ in detector.named_parameters() if name in missing]
    if unset:
        raise InputError(
            f"the checkpoint {checkpoint} lacks {len(unset)} of the detector's parameters, "
            f'such as {unset[0]}'
        )


def declared_names(config: Config, split: str) -> list[str]:
    """The classes that a split's data set is configured with. Its files need not exist."""
    dataset = innermost((backend.split_settings(config, split) or {}).get('dataset'))
    if not dataset:
        return []
    with as_input_error(f'cannot determine the classes of the {split} split'):
        backend.enter_scope(config)
        return list(map(str, backend.declared_names(dataset) or ()))


def innermost(dataset: Any) -> Any:
    """The settings of the first data set inside any lists and wrappers."""
    if dataset and isinstance(dataset, (list, tuple)):
        return innermost(dataset[0])
    inner = dataset and (dataset.get('dataset') or dataset.get('datasets'))
    return innermost(inner) if inner else dataset


def class_names(data_set: Sequence[str], detector: nn.Module, head: nn.Module) -> list[str]:
    """The head's class names, or an empty list if they are unknown.

    Raises if ``postproc.class_names``, the data set and the checkpoint disagree on a label.
    """
    lists = {
        'class_names': ((head.test_cfg or {}).get('postproc') or {}).get('class_names'),
        'the data set': data_set,
        'the checkpoint': getattr(detector, 'checkpoint_classes', None),
    }
    if head.postproc_profile.family.takes_classes_from_prompt:
        return list(lists['class_names'] or data_set)
    return agreed_names(lists, head.num_classes)


class Split:
    """The ground truth of a config's validation or test split, and predictions for its images.

    Args:
        config: From :func:`load_config`.
        name: ``'val'`` or ``'test'``.

    Attributes:
        samples: One ``Sample`` for each image, in the data set's order.
        class_names: The data set's classes, by label.
        is_test: Whether this is the same data set as the test split.
    """

    def __init__(self, config: Config, name: str) -> None:
        settings = backend.split_settings(config, name)
        if settings is None:
            raise InputError(f'the config has no {name} split: add one, or choose with --split')
        self._settings = settings
        #: The settings that determine the detector's inputs, besides the image files.
        self.input_settings = {key: value for key, value in settings.items() if key != 'workers'}
        self.batch_size: int = settings['batch_size']
        with as_input_error(f'cannot read the {name} split'):
            backend.enter_scope(config)
            self._dataset = backend.build_dataset(settings)
            parts = backend.parts(self._dataset)
            self.samples = [sample for part in parts for sample in backend.samples(part)]
            names = [tuple(map(str, backend.class_names(part) or ())) for part in parts]
        self.class_names = names[0]
        agreed_names({f'data set {i + 1}': part for i, part in enumerate(names)}, len(names[0]))
        #: The name of this split's evaluator, and its options if it is ``COCO_METRIC``.
        self.evaluator, self.evaluator_options = backend.evaluator(config, name, parts[0])
        self.annotation_files = [str(getattr(part, 'ann_file', '')) for part in parts]
        test = backend.split_settings(config, 'test')
        self.is_test = test is not None and test['dataset'] == settings['dataset']

    def predict(
        self, detector: nn.Module, indices: Sequence[int], device: torch.device
    ) -> Iterator[list[Prediction]]:
        """Predict these images in batches, as mmdet's test loop would."""
        with as_input_error('cannot predict'):
            yield from backend.predict(detector, self._dataset, self._settings, indices, device)
