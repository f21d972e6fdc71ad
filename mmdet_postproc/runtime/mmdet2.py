"""The runtime on mmdet 2. The package's docstring describes the calls."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmcv import Config
from mmcv.runner import load_checkpoint
from mmdet import models
from mmdet.apis import single_gpu_test
from mmdet.datasets import build_dataloader, build_dataset
from mmdet.utils import build_dp, get_device
from torch import nn

from .common import Detections, Evaluation

NAME = 'mmdet2'
POSTPROCESS_METHOD = 'get_bboxes'


def coco_test_options(annotations: Path, images: Path, classes: Sequence[str]) -> dict[str, Any]:
    return {
        'data.test.ann_file': str(annotations),
        'data.test.img_prefix': str(images),
        'data.test.classes': tuple(classes),
    }


def build_detector(config: Config, checkpoint: str | Path | None = None) -> nn.Module:
    detector = models.build_detector(config.model)
    if checkpoint is not None:
        load_checkpoint(detector, str(checkpoint), map_location='cpu', strict=True)
    return detector.eval()


def run_test(config: Config, detector: nn.Module) -> Evaluation:
    dataset = build_dataset(config.data.test, dict(test_mode=True))
    loader = build_dataloader(
        dataset, samples_per_gpu=1, workers_per_gpu=0, dist=False, shuffle=False
    )
    results = single_gpu_test(build_dp(detector, get_device(), device_ids=[0]), loader)
    metrics = dataset.evaluate(results, metric=config.evaluation.metric)
    return Evaluation(dict(metrics), [_join_classes(result) for result in results])


def _join_classes(per_class: Sequence[np.ndarray]) -> Detections:
    """mmdet 2 gives an image one (N, 5) array for each class, with the score in the last column."""
    rows = np.concatenate(per_class)
    labels = np.repeat(np.arange(len(per_class)), [len(found) for found in per_class])
    return Detections(rows[:, :4], rows[:, 4], labels)
