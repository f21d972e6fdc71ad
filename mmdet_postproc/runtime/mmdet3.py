"""The runtime's backend for mmdet 3 and its forks."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from mmdet.datasets import CocoDataset, LVISV05Dataset, XMLDataset
from mmdet.registry import DATASETS, MODELS
from mmdet.structures import DetDataSample
from mmengine import Config, ConfigDict, DictAction
from mmengine.fileio import get_local_path
from mmengine.hooks import Hook
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import init_default_scope
from mmengine.runner import CheckpointLoader, Runner, autocast
from mmengine.structures import InstanceData
from torch import nn
from torch.utils.data import Dataset

from .annotations import annotated_size, check_categories, coco_truths, lvis_verified
from .common import (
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

NAME = 'mmdet3'


def coco_test_options(annotations: Path, images: Path, classes: Sequence[str]) -> dict[str, object]:
    """The config overrides that point the test split at a data set in COCO format."""
    return {
        'test_dataloader.dataset.ann_file': str(annotations),
        'test_dataloader.dataset.data_prefix.img': str(images),
        'test_dataloader.dataset.metainfo.classes': tuple(classes),
        'test_evaluator.ann_file': str(annotations),
    }


def with_val_split(settings: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of ``settings`` whose validation split is the test split of ``other``."""
    val = {f'val_{part}': other[f'test_{part}'] for part in ('dataloader', 'evaluator')}
    return {**settings, **val, 'val_cfg': dict(type='ValLoop')}


def read_config(path: str) -> Config:
    return Config.fromfile(path)


def plain(config: Config) -> dict[str, Any]:
    """A deep copy of the config in built-in dicts, with classes replaced by their dotted names."""
    return copy.deepcopy(config.to_dict())


def enter_scope(config: Config) -> None:
    init_default_scope(config.get('default_scope') or 'mmdet')


def find_class(name: str, scope: str | None = None) -> type | None:
    """Look a class up in a scope. Another project, such as mmyolo, may reuse mmdet's names."""
    with MODELS.switch_scope_and_registry(scope) as registry:
        return registry.get(name)


def is_pure_python(config: Config) -> bool:
    """Whether the config is in mmengine's pure-Python style, which cannot have a ``_base_``."""
    return str(config.filename).endswith('.py') and Config._is_lazy_import(config.filename)


def build_model(config: Config) -> nn.Module:
    return revert_sync_batchnorm(MODELS.build(copy.deepcopy(config.model)))


def split_settings(config: Config, name: str) -> dict[str, Any] | None:
    """A split's data set and loader settings, or None if the config lacks the split."""
    loader = plain(config).get(f'{name}_dataloader')
    if not loader:
        return None
    return dict(
        dataset=loader['dataset'],
        batch_size=loader.get('batch_size', 1),
        collate=loader.get('collate_fn', dict(type='pseudo_collate')),
        half=bool((config.get('test_cfg') or {}).get('fp16')),
        workers=loader.get('num_workers', 0),
    )


def build_dataset(settings: Mapping[str, Any]) -> Dataset:
    dataset = DATASETS.build(Config(copy.deepcopy(dict(settings))).dataset)
    dataset.full_init()
    return dataset


def class_names(dataset: Dataset) -> Sequence[str] | None:
    return dataset.metainfo.get('classes')


def declared_names(dataset: Mapping[str, Any]) -> Sequence[str] | None:
    dataset_class = DATASETS.get(dataset.get('type', 'BaseDetDataset'))
    return dataset_class and dataset_class._load_metainfo(dataset.get('metainfo')).get('classes')


def checkpoint_names(meta: Mapping[str, Any]) -> Sequence[str] | None:
    dataset_meta = meta.get('dataset_meta') or {}
    return dataset_meta.get('classes') or dataset_meta.get('CLASSES') or meta.get('CLASSES')


def evaluator(config: Config, name: str, dataset: Dataset) -> tuple[str, dict[str, Any]]:
    """The name of a split's evaluator, and its options if it is COCO's."""
    configured = plain(config).get(f'{name}_evaluator') or []
    configured = (
        configured.get('metrics', configured) if isinstance(configured, dict) else configured
    )
    metrics = [configured] if isinstance(configured, dict) else configured
    by_type = {str(metric.get('type')).rpartition('.')[2]: metric for metric in reversed(metrics)}
    return (
        (COCO_METRIC, by_type['CocoMetric'])
        if 'CocoMetric' in by_type
        else (', '.join(by_type), {})
    )


def samples(dataset: Dataset) -> Iterator[Sample]:
    """Each image's path and ground truth, as the data set's evaluation sees them."""

    def is_stock(name: str) -> bool:
        return getattr(type(dataset), name, None) is getattr(CocoDataset, name)

    entries = [dataset.get_data_info(index) for index in range(len(dataset))]
    paths = [str(entry.get('img_path')) for entry in entries]
    ids, sizes = [entry.get('img_id') for entry in entries], map(annotated_size, entries)
    if is_stock('load_data_list'):
        classes = dataset.metainfo['classes']
        with get_local_path(dataset.ann_file, backend_args=dataset.backend_args) as path:
            if is_stock('parse_data_info'):
                truths, verified = coco_truths(str(path), classes, ids)
                yield from map(Sample, paths, truths, ids, verified, sizes)
                return
            check_categories(str(path), dataset.COCOAPI(path), classes)

    inner, verified = dataset, [None] * len(entries)
    while hasattr(inner, 'dataset'):  # as in a RepeatDataset
        inner = inner.dataset
    if isinstance(inner, LVISV05Dataset):
        with get_local_path(inner.ann_file, backend_args=inner.backend_args) as path:
            verified = lvis_verified(str(path), ids)
    ignored = DIFFICULT if isinstance(dataset, XMLDataset) else CROWD
    for entry, path, verified_labels, size in zip(entries, paths, verified, sizes):
        instances = entry.get('instances', ())
        truth = Truth.from_corners(
            [instance['bbox'] for instance in instances],
            [instance['bbox_label'] for instance in instances],
            [ignored if instance.get('ignore_flag') else OBJECT for instance in instances],
        )
        yield Sample(path, truth, None, verified_labels, size)


def parts(dataset: Dataset) -> list[Dataset]:
    """The data sets that a ``ConcatDataset`` joins."""
    joined = getattr(dataset, 'datasets', None)
    return [dataset] if joined is None else [leaf for part in joined for leaf in parts(part)]


def predict(
    detector: nn.Module,
    dataset: Dataset,
    settings: Mapping[str, Any],
    indices: Sequence[int],
    device: torch.device,
) -> Iterator[list[Prediction]]:
    loader = dict(
        dataset=dataset,
        sampler=list(indices),
        batch_size=settings['batch_size'],
        num_workers=settings['workers'],
        collate_fn=copy.deepcopy(settings['collate']),
    )
    detector.to(device)
    for batch in Runner.build_dataloader(loader):
        with torch.no_grad(), autocast(device.type, enabled=settings['half']):
            results = detector.test_step(batch)
        yield list(map(as_prediction, results))


def predict_tensor(detector: nn.Module, image: torch.Tensor, classes: Sequence[str]) -> object:
    """Predict on one preprocessed (1, 3, H, W) image, with a dummy proposal if there is no RPN."""
    meta = dict(dict.fromkeys(SHAPE_KEYS, tuple(image.shape[2:])), scale_factor=(1.0, 1.0))
    sample = DetDataSample(metainfo=dict(meta, text=tuple(classes), custom_entities=True))
    if not getattr(detector, 'with_rpn', True):
        sample.proposals = InstanceData(bboxes=torch.tensor([PROPOSAL]))
    return detector.predict(image, [sample])


def run_test(config: Config, detector: nn.Module) -> Evaluation:
    """Run mmdet's test loop on the test split."""
    collector = _DetectionCollector()
    with tempfile.TemporaryDirectory() as work_dir:
        runner = Runner(
            detector,
            work_dir,
            test_dataloader=config.test_dataloader,
            test_evaluator=config.test_evaluator,
            test_cfg=config.test_cfg,
            custom_hooks=[collector],
            default_scope=config.get('default_scope', 'mmdet'),
        )
        metrics = runner.test()
    return Evaluation(
        {name.rpartition('/')[2]: value for name, value in metrics.items()}, collector.detections
    )


class _DetectionCollector(Hook):
    """Collects the detections, which the runner passes only to its hooks and its evaluator."""

    def __init__(self) -> None:
        self.detections: list[Prediction] = []

    def after_test_iter(
        self,
        runner: Runner,
        batch_idx: int,
        data_batch: object = None,
        outputs: Sequence[DetDataSample] = (),
    ) -> None:
        self.detections.extend(map(as_prediction, outputs))


def as_prediction(sample: DetDataSample) -> Prediction:
    instances = sample.pred_instances
    boxes = getattr(instances.bboxes, 'tensor', instances.bboxes)
    return Prediction(
        *(values.cpu().numpy() for values in (boxes, instances.scores, instances.labels))
    )
