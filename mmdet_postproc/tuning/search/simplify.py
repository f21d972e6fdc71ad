"""Taking from a setting what costs time or lines, and gains nothing."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from ...core.options import parse
from ..score.objectives import MeanAP
from ..score.trials import Setting, Trials, changed
from .folds import Fits, Folds, distinct

#: What the search gives Soft-NMS and Matrix NMS. Higher exponents shrink the scores, and mmcv's
#: floor of 0.001 would then cut recall that mAP rewards.
LOWEST_MIN_SCORE = 1e-6
_MIN_SCORES = (LOWEST_MIN_SCORE, 1e-5, 1e-4, 3e-4, 0.001, 0.003, 0.01, 0.02, 0.03, 0.05)
#: tools/test.py prints mAP to three decimals, and so rounds away this much.
_MAX_LOSS = 0.0005


def without_defaults(trials: Trials, setting: Setting) -> Setting:
    """Without the keys of ``postproc`` that only repeat what the head does anyway."""

    def effect(own: Setting) -> tuple:
        stages = parse(own, trials.traits).stages
        return stages.fusion.settings(), stages.voting

    wanted = effect(setting)
    for keys in (('fusion', 'exponents'), ('voting', 'voting_iou'), ('voting_iou',)):
        shorter = changed(setting, **dict.fromkeys(keys))
        if effect(shorter) == wanted:
            setting = shorter
    return setting


def has_lowest_min_score(setting: Setting) -> bool:
    return (setting.get('nms') or {}).get('min_score') == LOWEST_MIN_SCORE


def with_highest_min_score(trials: Trials, folds: Folds, fits: Fits) -> Fits:
    """Each with the highest floor that costs no measurable mAP on the images that it may see.

    Weak detections take time in everything that follows, above all where each gets a mask.
    """
    result = list(fits)
    for setting, users in distinct(fits):
        if has_lowest_min_score(setting):
            ladder = [changed(setting, {**setting['nms'], 'min_score': s}) for s in _MIN_SCORES]
            for fit, step in zip(users, _highest_steps(trials, folds, ladder, users)):
                result[fit] = ladder[step]
    return result


def _highest_steps(trials: Trials, folds: Folds, ladder: Fits, fits: list[int]) -> Iterator[int]:
    """For each fit, by bisection: mAP only falls as the floor rises."""

    @functools.lru_cache(maxsize=None)
    def merits(step: int) -> dict[int, float]:
        score = MeanAP().scorer(trials, trials.outcome(ladder[step], coco=True))
        return {fit: score(folds.training[fit])[0] for fit in fits}

    for fit in fits:
        free, costly = 0, len(ladder)
        while costly - free > 1:
            middle = (free + costly) // 2
            is_free = merits(middle)[fit] >= merits(0)[fit] - _MAX_LOSS
            free, costly = (middle, costly) if is_free else (free, middle)
        yield free
