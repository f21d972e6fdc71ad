"""Preprocessing an image and calling a detector, on each major version of mmdet."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import InputError
from ..runtime import Config
from ..runtime.calls import backend, innermost
from ..runtime.common import Prediction
from ..stack import MMDET2
from .batches import Batch

if MMDET2:
    from mmdet.datasets import replace_ImageToTensor
    from mmdet.datasets.pipelines import Compose
else:
    from mmcv.transforms import Compose
    from mmdet.structures import DetDataSample


def pipeline_of(config: Config) -> list[dict[str, Any]]:
    """The test pipeline, without the steps that load annotations."""
    dataset = innermost((backend.split_settings(config, 'test') or {}).get('dataset'))
    if not (dataset and dataset.get('pipeline')):
        raise InputError('the config has no test pipeline: add one to its test split')
    return [step for step in dataset['pipeline'] if not str(step['type']).endswith('Annotations')]


def prepared(config: Config, model: nn.Module, path: str) -> Batch:
    """Load and preprocess one image as mmdet's test loop would."""
    if MMDET2:
        steps = Compose(replace_ImageToTensor(pipeline_of(config)))
        data = steps(dict(img_info=dict(filename=path), img_prefix=None))
        if len(data['img']) > 1:
            raise InputError('a graph takes one view: remove the others from MultiScaleFlipAug')
        image, meta = data['img'][0].data[None], data['img_metas'][0].data
    else:
        data = Compose(pipeline_of(config))(dict(img_path=path, img_id=0))
        data = model.data_preprocessor({key: [value] for key, value in data.items()}, False)
        image, meta = data['inputs'], data['data_samples'][0].metainfo
    pairs = (meta.get(key, (1, 1))[:2] for key in ('img_shape', 'scale_factor'))
    return Batch(image.float(), *(torch.tensor(np.array([pair], np.float32)) for pair in pairs))


def meta_of(
    img_shape: Sequence[int], scale: Sequence[float], input_size: Sequence[int]
) -> dict[str, object]:
    """The image metas for a resized (height, width), a (width, height) scale and a padded size."""
    channels = (3,) if MMDET2 else ()
    return dict(
        img_shape=(*img_shape, *channels),
        ori_shape=(img_shape[0] / scale[1], img_shape[1] / scale[0], *channels),
        pad_shape=(*input_size, *channels),
        batch_input_shape=tuple(input_size),
        scale_factor=np.array([*scale, *scale], np.float32) if MMDET2 else tuple(scale),
    )


def _samples(metas: Sequence[Mapping[str, object]]) -> list[DetDataSample]:
    samples = [DetDataSample() for _ in metas]
    for sample, meta in zip(samples, metas):
        for key, value in meta.items():  # the constructor would copy them, and lose the trace
            sample.set_field(value, key, field_type='metainfo')
    return samples


def head_result(
    detector: nn.Module, features: Sequence[Tensor], metas: list[dict[str, object]]
) -> object:
    """The head's output, before the detector converts it to its result format."""
    if MMDET2:
        return detector.bbox_head.simple_test(features, metas, rescale=True)
    samples = _samples(metas)
    if not hasattr(detector, 'forward_transformer'):
        return detector.bbox_head.predict(features, samples, rescale=True)
    queries = detector.forward_transformer(features, samples)
    return detector.bbox_head.predict(**queries, batch_data_samples=samples, rescale=True)


def predictions(detector: nn.Module, batch: Batch) -> list[Prediction]:
    """Predict a batch in PyTorch, with the method that mmdet's test loop calls."""
    pairs = zip(batch.img_shape.long().tolist(), batch.scale_factor.tolist())
    metas = [meta_of(shape, scale, batch.input.shape[2:]) for shape, scale in pairs]
    with torch.no_grad():
        if MMDET2:
            results = detector.simple_test(batch.input, metas, rescale=True)
        else:
            results = detector.predict(batch.input, _samples(metas))
    return list(map(backend.as_prediction, results))
