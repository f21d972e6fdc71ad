"""Warnings and remarks that accompany a result."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...runtime.names import listed
from ..score.trials import NO_IMAGE_SIZES, changed, selects_by_fusion
from .folds import Folds
from .grid import keeps_method
from .result import TuningResult

#: Below this recall, something other than the post-processing is wrong.
_MIN_RECALL = 0.05


def notes(result: TuningResult, folds: Folds) -> Iterator[str]:
    """Yield the notes on a finished search, as sentences."""
    trials, is_map = result.trials, result.plan.objective == 'map'
    yield from _data(result, folds)
    if result.grid.edges and result.best is not result.baseline:
        yield (
            f'The best cell lies on an edge of the grid ({", ".join(result.grid.edges)}): '
            'a better one may lie beyond it.'
        )
    if result.grid.images < trials.images:
        yield (
            f"The grid's cells were scored on {result.grid.images:,} random images, which is "
            'enough to choose among them. All other figures use all images.'
        )
    if is_map and trials.may_move_boxes and not trials.has_image_sizes:
        yield f'No box_correction was tried: {NO_IMAGE_SIZES}.'
    if is_map and trials.has_later_layers:
        yield 'Nothing that moves boxes was tried, as this head refines each box after the plugin.'
    if trials.is_rescored:
        yield (
            'conf_thr applies to the box score, before this head multiplies it by the mask score. '
            'mAP uses the product.'
        )
    if is_map and selects_by_fusion(trials.options):
        yield 'The fusion was not tuned, because this head selects candidates by fused score.'
    if not (is_map or keeps_method(trials) or trials.options.stages.suppression is None):
        yield "The starting config's suppression has no IoU threshold, so the grid uses hard NMS."
    if is_map and result.calibration is None and _may_have_rescaled(result):
        yield 'The scale of the scores may have changed: review any threshold that you apply.'
    if (
        result.best is not result.baseline
        and result.interval[0] <= 0
        and not result.precision_targets
    ):
        yield 'The interval of the gain includes 0: more images would narrow it.'
    yield from _crowding(result)


def _data(result: TuningResult, folds: Folds) -> Iterator[str]:
    trials, losses = result.trials, result.before.losses
    objects = len(trials.object_labels)
    reachable = objects - sum(losses[stage] for stage in ('no_box', 'score_thr', 'nms_pre'))
    if reachable < _MIN_RECALL * objects:
        yield (
            f'Only {reachable:,} of the {objects:,} objects have a candidate of their class, so '
            'these figures mean little. Check that the checkpoint, images and labels match.'
        )
    unreported = [
        name for name, label in zip(trials.class_names, trials.reported_labels) if label < 0
    ]
    if unreported:
        yield f'No figure here counts the classes that are never reported: {listed(unreported)}.'
    copies = trials.images - len(np.unique(trials.copies))
    if folds.splits_copies:
        yield 'Nearly all images are copies of each other, so the held-out figures are optimistic.'
    elif copies:
        yield f'{copies:,} images are copies of others, and are held out together with those.'
    if trials.rules.max_per_image is not None:
        yield (
            'The labels are federated, so all figures follow the rules of LVIS: a detection is '
            'a false positive only in an image where its class is labelled exhaustively.'
        )


def _may_have_rescaled(result: TuningResult) -> bool:
    settings = result.trials.start, result.test_cfg
    before, after = (
        changed(setting, box_correction=None, class_names=None) for setting in settings
    )
    return before != after and not result.trials.is_rescored


def _crowding(result: TuningResult) -> Iterator[str]:
    trials, limit = result.trials, result.trials.rules.max_boxes
    image_and_class = trials.object_images.astype(np.int64) * trials.classes + trials.object_labels
    max_objects = np.unique(image_and_class, return_counts=True)[1].max()
    if max_objects > limit:
        yield (
            f'An image has {max_objects} objects of one class, but COCO counts only the best '
            f'{limit} boxes of a class in an image for mAP, and '
            f'{trials.rules.max_boxes_ap50} for AP50.'
        )
    cap = trials.options.stages.limits.max_per_img
    crowded = np.count_nonzero(np.bincount(trials.object_images) > cap)
    if crowded:
        yield f'{crowded} images have more objects than max_per_img={cap} allows: raise it.'
