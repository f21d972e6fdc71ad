"""The runtime on mmdet 3 and its forks. The package's docstring describes the calls."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from mmdet.datasets import CocoDataset, XMLDataset
from mmdet.registry import DATASETS, MODELS
from mmdet.structures import DetDataSample
from mmengine import Config, ConfigDict, DictAction
from mmengine.fileio import get_local_path
from mmengine.hooks import Hook
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import init_default_scope
from mmengine.runner import CheckpointLoader, Runner, autocast
from torch import nn

from .common import CROWD, DIFFICULT, OBJECT, SHAPE_KEYS, Detections, Evaluation, Sample, Truth

__all__ = ['MODELS', 'CheckpointLoader', 'Config', 'ConfigDict', 'DictAction']

NAME = 'mmdet3'
POSTPROCESS_METHOD = 'predict_by_feat'


def coco_test_options(annotations: Path, images: Path, classes: Sequence[str]) -> dict[str, Any]:
    return {
        'test_dataloader.dataset.ann_file': str(annotations),
        'test_dataloader.dataset.data_prefix.img': str(images),
        'test_dataloader.dataset.metainfo.classes': tuple(classes),
        'test_evaluator.ann_file': str(annotations),
    }


def read_config(path: str) -> Config:
    return Config.fromfile(path)


def plain(config: Config) -> dict[str, Any]:
    """The classes and functions of a pure-Python config become their dotted names."""
    return copy.deepcopy(config.to_dict())


def enter_scope(config: Config) -> None:
    init_default_scope(config.get('default_scope') or 'mmdet')


def build_model(config: Config) -> nn.Module:
    return revert_sync_batchnorm(MODELS.build(copy.deepcopy(config.model)))


def split_settings(config: Config, name: str) -> dict[str, Any] | None:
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


def build_dataset(settings: Mapping[str, Any]) -> Any:
    dataset = DATASETS.build(Config(copy.deepcopy(dict(settings))).dataset)
    dataset.full_init()
    return dataset


def class_names(dataset: Any) -> Sequence[str] | None:
    return dataset.metainfo.get('classes')


def samples(dataset: Any) -> Iterator[Sample]:
    entries = (dataset.get_data_info(index) for index in range(len(dataset)))
    readers = ('load_data_list', 'parse_data_info')
    if all(getattr(type(dataset), name, None) is getattr(CocoDataset, name) for name in readers):
        with get_local_path(dataset.ann_file, backend_args=dataset.backend_args) as path:
            by_image = dataset.COCOAPI(path).imgToAnns
        for entry in entries:
            truth = Truth.from_coco(by_image[entry['img_id']], dataset.cat2label)
            yield Sample(entry['img_path'], truth, entry['img_id'])
        return
    ignored = DIFFICULT if isinstance(dataset, XMLDataset) else CROWD
    for entry in entries:
        instances = entry.get('instances', ())
        truth = Truth.from_corners(
            [instance['bbox'] for instance in instances],
            [instance['bbox_label'] for instance in instances],
            [ignored if instance.get('ignore_flag') else OBJECT for instance in instances],
        )
        yield Sample(str(entry.get('img_path')), truth)


def predict(
    detector: nn.Module,
    dataset: Any,
    settings: Mapping[str, Any],
    indices: Sequence[int],
    device: torch.device,
) -> Iterator[list[Detections]]:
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
        yield list(map(_detections, results))


def predict_tensor(detector: nn.Module, image: torch.Tensor) -> Any:
    meta = dict(dict.fromkeys(SHAPE_KEYS, tuple(image.shape[2:])), scale_factor=(1.0, 1.0))
    return detector.predict(image, [DetDataSample(metainfo=meta)])


def run_test(config: Config, detector: nn.Module) -> Evaluation:
    collector = _Collector()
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


class _Collector(Hook):
    """Keeps the detections, which the runner hands only to its hooks and its evaluator."""

    def __init__(self) -> None:
        self.detections: list[Detections] = []

    def after_test_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Sequence = ()
    ) -> None:
        self.detections.extend(map(_detections, outputs))


def _detections(sample: Any) -> Detections:
    found = sample.pred_instances
    boxes = getattr(found.bboxes, 'tensor', found.bboxes)
    return Detections(*(values.cpu().numpy() for values in (boxes, found.scores, found.labels)))
