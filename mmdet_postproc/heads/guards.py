"""Turns options that stock mmdet would silently ignore into errors.

A guard is a property on a stock class that checks one config attribute whenever it is set or read.
It changes no value and no method, so stock results stay as they are.
"""

from __future__ import annotations

import sys
import traceback
from typing import Any, Callable

import mmdet.models
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead

from ..errors import InputError, OptionError
from .catalog import is_stock, refusal, stock_names
from .engine import Engine
from .twins import TWINS


def install() -> None:
    models = mmdet.models
    others = (models.DETRHead, models.SOLOHead, models.BaseRoIHead, models.TwoStageDetector)
    for stock in (BaseDenseHead, *others):
        _guard(stock, 'test_cfg', _check_test_cfg)
    if hasattr(models, 'DetTTAModel'):
        _guard(models.DetTTAModel, 'tta_cfg', _check_stock_tta)


def twin_name(cls: type) -> str:
    """The type to use in place of this stock head. For any other, the error says what to do."""
    if not _has_twin(cls):
        raise InputError(f'the plugin does not run on {cls.__name__}. {how_to_serve(cls)}')
    return f'PostProc{cls.__name__}'


def _has_twin(cls: type) -> bool:
    return is_stock(cls) and f'PostProc{cls.__name__}' in TWINS


def how_to_serve(cls: type) -> str:
    """What to do so that the plugin runs on a head of this class, or why it cannot."""
    reason = refusal(stock_names(cls))
    if reason is not None:
        return reason
    if _has_twin(cls):
        return f"Set the head's type to 'PostProc{cls.__name__}'"
    if issubclass(cls, BaseDenseHead):
        return f'Use class PostProc{cls.__name__}({cls.__name__}, PostProcMixin) as its type'
    return 'mmdet_postproc serves only dense heads; an RPN reads test_cfg.rpn.postproc'


def _guard(cls: type, name: str, check: Callable[[Any, Any], None]) -> None:
    def read(module: Any) -> Any:
        if name not in module.__dict__:
            raise AttributeError(name)
        check(module, module.__dict__[name])
        return module.__dict__[name]

    def write(module: Any, value: Any) -> None:
        try:
            check(module, value)
        except OptionError:
            if not _builds_a_teacher():
                raise
        module.__dict__[name] = value

    def delete(module: Any) -> None:
        del module.__dict__[name]

    setattr(cls, name, property(read, write, delete))


def _builds_a_teacher() -> bool:
    """LAD hands its ``test_cfg`` to a teacher's head too, which never reads it."""
    owners = (frame.f_locals.get('self') for frame, _ in traceback.walk_stack(sys._getframe()))
    students = (owner for owner in owners if isinstance(owner, mmdet.models.LAD))
    return any(isinstance(getattr(student, 'bbox_head', None), Engine) for student in students)


def _check_test_cfg(module: Any, cfg: Any) -> None:
    if isinstance(cfg, dict) and cfg.get('postproc') and not isinstance(module, Engine):
        raise OptionError(
            f'test_cfg.postproc would have no effect on {type(module).__name__}. '
            f'{how_to_serve(type(module))}'
        )


def _check_stock_tta(wrapper: Any, cfg: Any) -> None:
    if getattr(wrapper, 'keeps_postproc_options', False):
        return
    lost = ['tta_cfg.postproc'] if isinstance(cfg, dict) and cfg.get('postproc') else []
    head = getattr(wrapper.module, 'bbox_head', None)
    if isinstance(head, Engine):
        options = head.postproc_options()
        own, merge = options.stages.suppression, (cfg or {}).get('nms') or {}
        merge_decays = merge.get('type') == 'soft_nms'
        differs = {
            'max_per_class': len(options.stages.limits.max_per_class) > 0,
            'class_groups': options.stages.class_groups is not None,
            'extra_fields': bool(options.extra_fields),
            'conf_thr': merge_decays and 'postproc.conf_thr' in options.beyond_stock,
            'the scores of a single Soft-NMS': merge_decays and own is not None and own.decays,
        }
        lost += [name for name, is_so in differs.items() if is_so]
    if lost:
        raise OptionError(
            f'{type(wrapper).__name__} merges the views in its own way and would lose '
            f"{', '.join(lost)}. Set tta_model = dict(type='PostProcTTAModel')"
        )
