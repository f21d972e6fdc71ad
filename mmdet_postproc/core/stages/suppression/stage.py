"""The suppression stage."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping, Sequence

import numpy as np

from ...config.describe import format_value
from ...config.traits import UNLIMITED
from ...config.values import refuse
from ...instances import Instances
from ..base import Context, Stage, StageConfig, TensorContext, UnderTTA
from ..limits import rows_within_limits, within_limits
from . import arrays
from .config import Method, parse_nms

_TITLES = dict(nms='NMS', soft_nms='Soft-NMS', matrix_nms='Matrix NMS', wbf='WBF')
_NO_METHOD = Method('none', {})


@dataclass(frozen=True, eq=False)
class Suppression(Stage):
    """Removes, decays or fuses duplicates, and keeps the best detections within the limits."""

    method: Method
    #: (classes,) int64: the group of each class, or None where each class is a group of its own.
    class_groups: np.ndarray | None = None

    keys = ('nms', 'class_groups')
    per_class_keys = ('iou_threshold',)
    under_tta = UnderTTA.EITHER

    @classmethod
    def parse(cls, config: StageConfig) -> Suppression | None:
        method = parse_nms(f'{config.key}.nms', config.test_cfg.get('nms'), config.classes)
        key, groups = config.option('class_groups')
        if groups is None:
            return None if method is None else cls(method)
        if method is None or method.class_agnostic:
            refuse(key, groups, 'it needs an nms that is not class_agnostic')
        return cls(method, config.classes.groups(key, groups))

    def describe(self, names: Sequence[str]) -> dict[str, str]:
        method, groups = self.method, self.class_groups
        keys = dict(method.params, class_agnostic=method.class_agnostic)
        if method.type == 'wbf':
            keys['conf_type'] = keys['conf_type'] or 'max'
        if method.max_num != UNLIMITED:
            keys['max_num'] = method.max_num
        listed = ', '.join(f'{key}={format_value(value, names)}' for key, value in keys.items())
        rows = {'nms': f'{method.type}: {listed}'}
        if groups is not None:
            members = (np.flatnonzero(groups == group).tolist() for group in np.unique(groups))
            named = [
                [names[i] if names else i for i in labels] for labels in members if len(labels) > 1
            ]
            rows['class_groups'] = str(named)
        return rows

    def summary(self, names: Mapping[int, str]) -> dict[str, str]:
        method, params = self.method, self.method.params
        phrase = _TITLES.get(method.type, method.type)
        ious = np.ravel(params.get('iou_threshold', ()))
        if method.type == 'soft_nms':
            phrase = f'{params["method"]} {phrase}'.replace('gaussian', 'Gaussian')
        if method.type == 'matrix_nms' or params.get('method') == 'gaussian':
            phrase += f' with sigma {params["sigma"]:g}'
        elif len(ious) == 1:
            phrase += f' at IoU {ious[0]:g}'
        if method.decays:
            phrase += f', down to a score of {params["min_score"]:g}'
        return {'suppression': phrase}

    def unexportable(self) -> str | None:
        if self.method.type == 'wbf':
            return "nms.type='wbf' (it moves a cluster with every box; voting comes close)"
        if self.method.function is not None:
            return f'nms.type={self.method.type!r} (a function that runs outside the graph)'
        return None

    def lost_in_stock_tta(self, merge_decays: bool) -> list[str]:
        lost = [] if self.class_groups is None else ['class_groups']
        if merge_decays and self.method.decays:
            lost.append('the scores of a single Soft-NMS')
        return lost

    @property
    def indexes_by_label(self) -> bool:
        thresholds = self.method.params.get('iou_threshold')
        is_per_class = isinstance(thresholds, np.ndarray) and thresholds.size > 1
        return is_per_class or self.class_groups is not None

    @property
    def uses_lower_scored_boxes(self) -> bool:
        return self.method.type not in ('nms', 'soft_nms', 'matrix_nms')

    @property
    def moves_boxes(self) -> str | None:
        return "nms.type='wbf'" if self.method.type == 'wbf' else None

    @property
    def mixes_classes(self) -> bool:
        """Whether a box can suppress one of another class."""
        return self.method.class_agnostic or self.class_groups is not None

    def apply(self, instances: Instances, context: Context) -> Instances:
        if self.method is _NO_METHOD:
            return within_limits(instances, context.limits, UNLIMITED)
        groups = instances.labels
        if self.method.class_agnostic:
            groups = np.zeros_like(groups)
        elif self.class_groups is not None:
            groups = self.class_groups[groups]
        return arrays.suppress(instances, groups, self.method, context)

    def apply_tensors(self, instances: Instances, context: TensorContext) -> Instances:
        from ...tensor_ops.rows import take_instances
        from .tensors import final_scores

        if self.method is not _NO_METHOD:
            instances = instances.replace(
                scores=final_scores(instances, self.method, self.class_groups, context)
            )
        rows = rows_within_limits(
            instances.scores, instances.labels, context.limits, self.method.max_num
        )
        return take_instances(instances, rows).replace(indices=rows)


#: What runs under ``nms=None``: only the limits.
NO_SUPPRESSION = Suppression(_NO_METHOD)
