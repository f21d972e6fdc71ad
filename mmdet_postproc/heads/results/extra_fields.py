"""``postproc.extra_fields``."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Sequence

import mmengine
import numpy as np
from mmengine.structures import InstanceData

from ...core.options import EXTRA_FIELDS
from ...core.select import Outputs, Rows, Selected

if TYPE_CHECKING:
    from mmdet.structures import DetDataSample


def extra_fields(
    names: Sequence[str], outputs: Outputs, selected: Selected
) -> dict[str, np.ndarray | Rows]:
    """Return the requested per-detection fields, in the form that ``deliver`` takes."""
    fields: dict[str, np.ndarray | Rows] = {}
    for name in names:
        _patch_inferencer()
        if name == 'class_scores':
            fields[name] = Rows(outputs.cls, selected, activate=True)
        else:
            fields[name] = getattr(selected, name).copy()
    return fields


def add_empty_fields(results: InstanceData, names: Sequence[str], classes: int) -> None:
    """Add the fields to the empty result that mmdet returns when there are no proposals."""
    for name in names:
        _patch_inferencer()
        is_scores = name == 'class_scores'
        results[name] = (
            results.scores.new_zeros(0, classes) if is_scores else results.labels.clone()
        )


@functools.lru_cache(maxsize=None)
def _patch_inferencer() -> None:
    """Add the extra fields to ``DetInferencer``'s dicts and JSON files, which omit unknown ones."""
    from mmdet.apis import DetInferencer

    stock = DetInferencer.pred2dict

    @functools.wraps(stock)
    def pred2dict(
        self: DetInferencer, data_sample: DetDataSample, pred_out_dir: str = ''
    ) -> dict[str, object]:
        default_stem = str(self.num_predicted_imgs)
        result = stock(self, data_sample, pred_out_dir)
        instances = data_sample.get('pred_instances', {})
        extra = {name: instances[name].tolist() for name in EXTRA_FIELDS if name in instances}
        result.update(extra)
        if extra and pred_out_dir:
            stem = Path(data_sample.img_path).stem if 'img_path' in data_sample else default_stem
            mmengine.dump(result, f'{pred_out_dir}/preds/{stem}.json')
        return result

    DetInferencer.pred2dict = pred2dict
