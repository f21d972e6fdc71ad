"""The runtime on mmdet 3 and its forks. The package's docstring describes the calls."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmdet.registry import MODELS
from mmengine import Config
from mmengine.hooks import Hook
from mmengine.registry import init_default_scope
from mmengine.runner import Runner, load_checkpoint
from torch import nn

from .common import Detections, Evaluation

NAME = 'mmdet3'
POSTPROCESS_METHOD = 'predict_by_feat'


def coco_test_options(annotations: Path, images: Path, classes: Sequence[str]) -> dict[str, Any]:
    return {
        'test_dataloader.dataset.ann_file': str(annotations),
        'test_dataloader.dataset.data_prefix.img': str(images),
        'test_dataloader.dataset.metainfo.classes': tuple(classes),
        'test_evaluator.ann_file': str(annotations),
    }


def build_detector(config: Config, checkpoint: str | Path | None = None) -> nn.Module:
    init_default_scope(config.get('default_scope', 'mmdet'))
    detector = MODELS.build(config.model)
    if checkpoint is not None:
        load_checkpoint(detector, str(checkpoint), map_location='cpu', strict=True)
    return detector.eval()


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
        for sample in outputs:
            found = sample.pred_instances.cpu().numpy()
            self.detections.append(Detections(found.bboxes, found.scores, found.labels))
