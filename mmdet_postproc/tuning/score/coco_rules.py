"""The parameters of mAP and AP50, chosen to reproduce the config's evaluator."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ...errors import InputError

#: The IoU threshold of a true positive, for every metric but mAP.
MATCH_IOU = 0.5
_MAX_LEVELS = 16  # one bit each in a uint16
_DEFAULT_MAX_BOXES = 100


class CocoRules(NamedTuple):
    """The parameters of COCO evaluation, with pycocotools' defaults."""

    ious: tuple[float, ...] = tuple(np.linspace(0.5, 0.95, 10).tolist())
    #: How many of the boxes of one class in one image count for mAP, and for AP50.
    max_boxes: int = _DEFAULT_MAX_BOXES
    max_boxes_ap50: int = _DEFAULT_MAX_BOXES
    #: How many of an image's boxes count for both, whatever their classes.
    max_per_image: int | None = None

    @classmethod
    def of_mmdet(cls, options: Mapping[str, Any]) -> CocoRules:
        """From the options of mmdet's COCO metric.

        pycocotools counts AP50 up to the last of ``proposal_nums``, and mAP up to 100. Without
        100 among them it has no mAP, so the last is used here for both.
        """
        limits = sorted(options.get('proposal_nums') or (100, 300, 1000))
        max_boxes = _DEFAULT_MAX_BOXES if _DEFAULT_MAX_BOXES in limits else limits[-1]
        iou_thrs = options.get('iou_thrs')
        ious = cls().ious if iou_thrs is None else tuple(np.ravel(iou_thrs).tolist())
        rules = cls(ious, max_boxes, limits[-1])
        if len(rules.levels) > _MAX_LEVELS:
            raise InputError(
                f"tune supports at most {_MAX_LEVELS - 1} values in the evaluator's iou_thrs"
            )
        return rules

    @property
    def levels(self) -> np.ndarray:
        """The IoU levels to match at: ``MATCH_IOU``, and then mAP's others."""
        return np.array([MATCH_IOU, *(iou for iou in self.ious if iou != MATCH_IOU)])

    @property
    def map_levels(self) -> range:
        """Which of ``levels`` count for mAP."""
        return range(int(MATCH_IOU not in self.ious), len(self.levels))


#: For federated labels.
LVIS_RULES = CocoRules(max_boxes=300, max_boxes_ap50=300, max_per_image=300)
