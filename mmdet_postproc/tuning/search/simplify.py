"""Simplifying a setting: dropping redundant keys, and raising ``min_score``."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from ...core.options import parse
from ..score.objectives import MeanAP
from ..score.trials import Setting, Trials, changed
from .folds import Fits, Folds, distinct

#: The ``min_score`` of Soft-NMS and Matrix NMS during the search. Higher exponents shrink the
#: scores, and mmcv's default of 0.001 would then cut recall that mAP rewards.
LOWEST_MIN_SCORE = 1e-6
_MIN_SCORES = (LOWEST_MIN_SCORE, 1e-5, 1e-4, 3e-4, 0.001, 0.003, 0.01, 0.02, 0.03, 0.05)
#: tools/test.py prints mAP to three decimals, and so rounds away this much.
_MAX_LOSS = 0.0005


def without_defaults(trials: Trials, setting: Setting) -> Setting:
    """Drop the keys of ``postproc`` that only repeat the head's defaults."""

    def effect(test_cfg: Setting) -> tuple:
        stages = parse(test_cfg, trials.traits).stages
        return stages.fusion.settings(), stages.voting

    original = effect(setting)
    for keys in (('fusion', 'exponents'), ('voting', 'voting_iou'), ('voting_iou',)):
        shorter = changed(setting, **dict.fromkeys(keys))
        if effect(shorter) == original:
            setting = shorter
    return setting


def has_lowest_min_score(setting: Setting) -> bool:
    return (setting.get('nms') or {}).get('min_score') == LOWEST_MIN_SCORE


def with_highest_min_score(trials: Trials, folds: Folds, fits: Fits) -> Fits:
    """Give each fit the highest ``min_score`` that costs no measurable mAP in training.

    Low-scoring detections slow down all later stages, especially mask prediction.
    """
    result = list(fits)
    for setting, fit_indices in distinct(fits):
        if has_lowest_min_score(setting):
            settings = [changed(setting, {**setting['nms'], 'min_score': s}) for s in _MIN_SCORES]
            for fit, index in zip(
                fit_indices, _highest_indices(trials, folds, settings, fit_indices)
            ):
                result[fit] = settings[index]
    return result


def _highest_indices(
    trials: Trials, folds: Folds, settings: Fits, fits: list[int]
) -> Iterator[int]:
    """For each fit, bisect the index of that setting. mAP never rises with ``min_score``."""

    @functools.lru_cache(maxsize=None)
    def merits(index: int) -> dict[int, float]:
        score = MeanAP().scorer(trials, trials.outcome(settings[index], coco=True))
        return {fit: score(folds.training[fit])[0] for fit in fits}

    for fit in fits:
        low, high = 0, len(settings)
        while high - low > 1:
            middle = (low + high) // 2
            keeps_map = merits(middle)[fit] >= merits(0)[fit] - _MAX_LOSS
            low, high = (middle, high) if keeps_map else (low, middle)
        yield low
