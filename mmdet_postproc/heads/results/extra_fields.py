"""``postproc.extra_fields``."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any, Sequence

import mmengine
from mmengine.structures import InstanceData

from ...core.options import EXTRA_FIELDS
from ...core.select import Outputs, Rows, Selected


def extra_fields(names: Sequence[str], outputs: Outputs, selected: Selected) -> dict[str, Any]:
    """For ``deliver``."""
    fields: dict[str, Any] = {}
    for name in names:
        _teach_inferencer()
        if name == 'class_scores':
            fields[name] = Rows(outputs.cls, selected, activate=True)
        else:
            fields[name] = getattr(selected, name).copy()
    return fields


def add_empty_fields(results: InstanceData, names: Sequence[str], classes: int) -> None:
    """For the result that mmdet makes by itself when an RoI head gets no proposals."""
    for name in names:
        _teach_inferencer()
        is_scores = name == 'class_scores'
        results[name] = (
            results.scores.new_zeros(0, classes) if is_scores else results.labels.clone()
        )


@functools.lru_cache(maxsize=None)
def _teach_inferencer() -> None:
    """``DetInferencer`` copies a fixed list of fields into its dicts and json files: add ours."""
    from mmdet.apis import DetInferencer

    stock = DetInferencer.pred2dict

    @functools.wraps(stock)
    def pred2dict(self: Any, data_sample: Any, pred_out_dir: str = '') -> dict[str, Any]:
        unnamed = str(self.num_predicted_imgs)
        result = stock(self, data_sample, pred_out_dir)
        found = data_sample.get('pred_instances', {})
        extra = {name: found[name].tolist() for name in EXTRA_FIELDS if name in found}
        result.update(extra)
        if extra and pred_out_dir:
            stem = Path(data_sample.img_path).stem if 'img_path' in data_sample else unnamed
            mmengine.dump(result, f'{pred_out_dir}/preds/{stem}.json')
        return result

    DetInferencer.pred2dict = pred2dict
