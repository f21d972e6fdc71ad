"""Run the toy detector through mmdet's test loop, once for each post-processing variant."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from .. import runtime

_PLUGIN = {'model.bbox_head.type': 'PostProcFCOSHead'}
_SOFT_NMS = dict(_delete_=True, type='soft_nms', method='gaussian', sigma=0.5)
VARIANTS: dict[str, Mapping[str, object]] = {
    'stock mmdet, NMS': {},
    'plugin, same settings': _PLUGIN,
    'plugin, Gaussian Soft-NMS': {**_PLUGIN, 'model.test_cfg.nms': _SOFT_NMS},
}


class VariantResult(NamedTuple):
    name: str
    mean_ap: float
    seconds: float  # the median post-processing time of one image
    detections: list[runtime.Prediction]


def compare(config: Path, checkpoint: Path) -> Iterator[VariantResult]:
    """Yield the result of each variant as soon as it is known, the stock one first."""
    for variant, options in VARIANTS.items():
        yield _evaluate(variant, config, checkpoint, options)


def _evaluate(
    name: str, path: Path, checkpoint: Path, options: Mapping[str, object]
) -> VariantResult:
    with runtime.quiet():
        config = runtime.load_config(path, options)
        detector = runtime.build_detector(config, checkpoint)
        seconds = _time_postprocessing(detector.bbox_head)
        metrics, detections = runtime.run_test(config, detector)
    # The first image is the warm-up: it pays for compiling or loading the kernels.
    return VariantResult(name, metrics['bbox_mAP'], statistics.median(seconds[1:]), detections)


def _time_postprocessing(head: torch.nn.Module) -> list[float]:
    """Wrap the head's post-processing, and return the list that collects each call's duration."""
    postprocess = getattr(head, runtime.POSTPROCESS_METHOD)
    seconds: list[float] = []

    def timed(*args: object, **kwargs: object) -> object:
        start = _clock()
        detections = postprocess(*args, **kwargs)
        seconds.append(_clock() - start)
        return detections

    setattr(head, runtime.POSTPROCESS_METHOD, timed)
    return seconds


def _clock() -> float:
    # mmdet's loop takes a GPU if there is one, and the network's queued work must not be counted.
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()
