"""The runtime's backend for mmdet 2."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmcv import Config, ConfigDict, DictAction
from mmcv.parallel import collate
from mmcv.runner import CheckpointLoader, wrap_fp16_model
from mmdet import datasets, models
from mmdet.apis import single_gpu_test
from mmdet.models.builder import MODELS
from mmdet.utils import build_dp, get_device, replace_cfg_vals, update_data_root
from torch import nn
from torch.utils.data import DataLoader, Dataset

from .annotations import annotated_size, check_categories, coco_truths, lvis_verified
from .common import (
    ANY_CLASS,
    COCO_METRIC,
    CROWD,
    DIFFICULT,
    OBJECT,
    PROPOSAL,
    SHAPE_KEYS,
    Evaluation,
    Prediction,
    Sample,
    Truth,
)

__all__ = ['CheckpointLoader', 'Config', 'ConfigDict', 'DictAction']

NAME = 'mmdet2'


def coco_test_options(annotations: Path, images: Path, classes: Sequence[str]) -> dict[str, object]:
    """The config overrides that point the test split at a data set in COCO format."""
    return {
        'data.test.ann_file': str(annotations),
        'data.test.img_prefix': str(images),
        'data.test.classes': tuple(classes),
    }


def with_val_split(settings: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of ``settings`` whose validation split is the test split of ``other``."""
    return {**settings, 'data': {**settings['data'], 'val': other['data']['test']}}


def read_config(path: str) -> Config:
    """Read a config and apply the rewrites that mmdet's tools apply."""
    raw = Config.fromfile(path)
    config = Config(plain(replace_cfg_vals(raw)), raw.text, raw.filename)
    update_data_root(config)
    if 'model' in config and config.get('test_cfg') and not config.model.get('test_cfg'):
        config.model.test_cfg = config.pop('test_cfg')  # where early 2.x configs have it
    return config


def plain(config: Config) -> dict[str, Any]:
    """A deep copy of the config in built-in dicts."""
    return copy.deepcopy(config._cfg_dict.to_dict())


def enter_scope(config: Config) -> None:
    """mmdet 2 has one scope only."""


def find_class(name: str) -> type | None:
    return MODELS.get(name)


def is_pure_python(config: Config) -> bool:
    """Whether the config is in mmengine's pure-Python style, which cannot have a ``_base_``."""
    return False


def build_model(config: Config) -> nn.Module:
    return models.build_detector(copy.deepcopy(config.model))


def split_settings(config: Config, name: str) -> dict[str, Any] | None:
    """A split's data set and loader settings, or None if the config lacks the split."""
    data = plain(config).get('data', {})
    if not data.get(name):
        return None
    loader = data.get(f'{name}_dataloader', {})
    parts = data[name] if isinstance(data[name], list) else [data[name]]
    sizes = [part.pop('samples_per_gpu', loader.get('samples_per_gpu', 1)) for part in parts]
    for part in parts:
        inner = part.get('dataset', part)  # as in a RepeatDataset
        if max(sizes) > 1 and 'pipeline' in inner:
            inner['pipeline'] = datasets.replace_ImageToTensor(inner['pipeline'])
    return dict(
        dataset=data[name],
        batch_size=max(sizes),
        half=config.get('fp16') is not None,
        workers=loader.get('workers_per_gpu', data.get('workers_per_gpu', 2)),
    )


def build_dataset(settings: Mapping[str, Any]) -> Dataset:
    dataset_cfg = Config(copy.deepcopy(dict(settings))).dataset
    return datasets.build_dataset(dataset_cfg, dict(test_mode=True))


def class_names(dataset: Dataset) -> Sequence[str] | None:
    return dataset.CLASSES


def declared_names(dataset: Mapping[str, Any]) -> Sequence[str] | None:
    dataset_class = datasets.DATASETS.get(dataset.get('type', 'CustomDataset'))
    return dataset_class and dataset_class.get_classes(dataset.get('classes'))


def checkpoint_names(meta: Mapping[str, Any]) -> Sequence[str] | None:
    return meta.get('CLASSES')


def evaluator(config: Config, name: str, dataset: Dataset) -> tuple[str, dict[str, Any]]:
    """The name of a split's evaluator, and its options if it is COCO's."""
    if type(dataset).evaluate is datasets.CocoDataset.evaluate:
        return COCO_METRIC, plain(config).get('evaluation') or {}
    return f'{type(dataset).__name__}.evaluate', {}


def samples(dataset: Dataset) -> Iterator[Sample]:
    """Each image's path and ground truth, as the data set's evaluation sees them."""

    def is_stock(name: str) -> bool:
        return getattr(type(dataset), name, None) is getattr(datasets.CocoDataset, name)

    entries = dataset.data_infos
    paths = [os.path.join(dataset.img_prefix or '', entry['filename']) for entry in entries]
    ids, sizes = [entry.get('id') for entry in entries], list(map(annotated_size, entries))
    if is_stock('load_annotations'):
        if is_stock('get_ann_info') and is_stock('_parse_ann_info'):
            with dataset.file_client.get_local_path(dataset.ann_file) as local:
                truths, verified = coco_truths(str(local), dataset.CLASSES, ids)
            yield from map(Sample, paths, truths, ids, verified, sizes)
            return
        check_categories(dataset.ann_file, dataset.coco, dataset.CLASSES)
    is_lvis = isinstance(dataset, datasets.LVISV05Dataset)
    verified = lvis_verified(dataset.ann_file, ids) if is_lvis else [None] * len(entries)
    ignored = DIFFICULT if isinstance(dataset, datasets.XMLDataset) else CROWD
    for index, path in enumerate(paths):
        annotations = dataset.get_ann_info(index)
        regions = annotations.get('bboxes_ignore')
        regions = [] if regions is None else regions
        labels = annotations.get('labels_ignore')
        truth = Truth.from_corners(
            [*annotations['bboxes'], *regions],
            [*annotations['labels'], *([ANY_CLASS] * len(regions) if labels is None else labels)],
            [OBJECT] * len(annotations['bboxes']) + [ignored] * len(regions),
        )
        yield Sample(path, truth, None, verified[index], sizes[index])


def parts(dataset: Dataset) -> list[Dataset]:
    """The data sets that a ``ConcatDataset`` joins or a ``RepeatDataset`` repeats."""
    if isinstance(dataset, datasets.RepeatDataset):
        return parts(dataset.dataset) * dataset.times
    joined = getattr(dataset, 'datasets', None)
    return [dataset] if joined is None else [leaf for part in joined for leaf in parts(part)]


def predict(
    detector: nn.Module,
    dataset: Dataset,
    settings: Mapping[str, Any],
    indices: Sequence[int],
    device: torch.device,
) -> Iterator[list[Prediction]]:
    size = settings['batch_size']
    batches = DataLoader(
        dataset,
        size,
        sampler=list(indices),
        num_workers=settings['workers'],
        collate_fn=functools.partial(collate, samples_per_gpu=size),
    )
    if settings['half']:
        wrap_fp16_model(detector)
    wrapped = build_dp(detector, device.type, device_ids=[device.index or 0])
    for batch in batches:
        with torch.no_grad():
            results = wrapped(return_loss=False, rescale=True, **batch)
        yield list(map(as_prediction, results))


def predict_tensor(detector: nn.Module, image: torch.Tensor, classes: Sequence[str]) -> object:
    """Predict on one preprocessed (1, 3, H, W) image, with a dummy proposal if there is no RPN."""
    size = tuple(image.shape[2:])
    meta = dict(dict.fromkeys(SHAPE_KEYS, (*size, 3)), batch_input_shape=size)
    geometry = dict(scale_factor=np.ones(4, np.float32), flip=False)
    proposals = [] if getattr(detector, 'with_rpn', True) else [[torch.tensor([PROPOSAL])]]
    return detector.simple_test(image, [{**meta, **geometry}], *proposals, rescale=True)


def run_test(config: Config, detector: nn.Module) -> Evaluation:
    """Run mmdet's test loop on the test split."""
    dataset = build_dataset(dict(dataset=config.data.test))
    loader = datasets.build_dataloader(
        dataset, samples_per_gpu=1, workers_per_gpu=0, dist=False, shuffle=False
    )
    results = single_gpu_test(build_dp(detector, get_device(), device_ids=[0]), loader)
    metrics = dataset.evaluate(results, metric=config.evaluation.metric)
    return Evaluation(dict(metrics), [as_prediction(result) for result in results])


def as_prediction(result: list[np.ndarray] | tuple[list[np.ndarray], object]) -> Prediction:
    """mmdet 2 gives an image one (N, 5) array for each class, with the score in the last column."""
    per_class = result[0] if isinstance(result, tuple) else result  # (boxes, masks)
    rows = np.concatenate(per_class)
    labels = np.repeat(np.arange(len(per_class)), [len(dets) for dets in per_class])
    return Prediction(rows[:, :4], rows[:, 4], labels)
