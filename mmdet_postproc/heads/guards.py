"""Turns options that stock mmdet would silently ignore into errors. No stock result changes."""

from __future__ import annotations

import functools
from typing import Any, Callable, Mapping

from mmdet.models.detectors.lad import LAD
from mmdet.models.detectors.two_stage import TwoStageDetector
from torch import nn

from ..errors import OptionError
from ..stack import MMDET2
from .capture import find_heads
from .compatibility import STOCK_RPN, lost_in_stock_merge
from .declarations import Declarations
from .family import FAMILIES, refusal, stock_bases
from .head_options import HeadOptions
from .hooks import HOOKS
from .roi.box_families import Boxes
from .twins import stock_class, twin_of


def install() -> None:
    """Patch mmdet's classes to reject options that they would ignore."""
    heads = list(filter(None, map(stock_class, FAMILIES)))
    for cls in (*heads, TwoStageDetector):
        if not hasattr(cls, 'test_cfg'):
            _guard_attribute(cls, 'test_cfg', _check_test_cfg)
    for cls in heads:
        for hook in filter(vars(cls).__contains__, HOOKS):
            setattr(cls, hook, _with_checked_cfg(vars(cls)[hook]))
    LAD.__init__ = _wrap_lad_init(LAD.__init__)
    TwoStageDetector.__init__ = _wrap_two_stage_init(TwoStageDetector.__init__)
    if not MMDET2:
        from mmdet.models.dense_heads.condinst_head import CondInstMaskHead
        from mmdet.models.test_time_augs import DetTTAModel

        # Exempt: it receives a copy of the box head's test_cfg, which that head applies.
        CondInstMaskHead.test_cfg = None
        _guard_attribute(DetTTAModel, 'tta_cfg', _check_stock_tta)


def how_to_enable(cls: type) -> str:
    """Explain how to enable the plugin on a head of this class, or why it is unsupported."""
    name, reason = cls.__name__, refusal(cls.__mro__)
    if reason is not None:
        return reason
    if twin_of(cls):
        return f"Set the head's type to 'PostProc{name}'"
    if issubclass(cls, TwoStageDetector):
        return 'A two-stage detector takes it in test_cfg.rcnn, and its RPN in test_cfg.rpn'
    for family in stock_bases(cls.__mro__).values():
        if issubclass(family, Boxes):
            return "Make the RoI head's type a twin, such as 'PostProcStandardRoIHead'"
        return (
            f'Add the mixin: register class {name}WithPostProc({name}, {family.mixin}), with '
            f"{name} from {cls.__module__}, and make that the head's type"
        )
    return "It derives from none of mmdet's dense, query or RoI heads"


def _guard_attribute(cls: type, name: str, check: Callable[..., None]) -> None:
    """Check a config whenever it is set or read, since users edit theirs in place."""

    def read(module: nn.Module) -> object:
        if name not in module.__dict__:
            raise AttributeError(name)
        check(module, module.__dict__[name])
        return module.__dict__[name]

    def write(module: nn.Module, value: object) -> None:
        check(module, value)
        module.__dict__[name] = value

    setattr(cls, name, property(read, write, lambda module: module.__dict__.pop(name)))


def _with_checked_cfg(hook: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(hook)
    def checked(self: nn.Module, *args: object, **kwargs: Any) -> object:
        for value in (*args, *kwargs.values()):
            _check_test_cfg(self, value)
        return hook(self, *args, **kwargs)

    return checked


def _has_options(cfg: object) -> bool:
    return isinstance(cfg, dict) and bool(cfg.get('postproc'))


def _check_test_cfg(module: nn.Module, cfg: object) -> None:
    if not isinstance(module, Declarations) and _has_options(cfg):
        raise OptionError(
            f'test_cfg.postproc would have no effect on {type(module).__name__}. '
            f'{how_to_enable(type(module))}'
        )


def _wrap_lad_init(stock_init: Callable[..., None]) -> Callable[..., None]:
    """Keep the options away from LAD's teacher head, which never predicts and may be stock."""

    @functools.wraps(stock_init)
    def init(self: nn.Module, *args: object, **kwargs: Any) -> None:
        test_cfg = kwargs.pop('test_cfg') if _has_options(kwargs.get('test_cfg')) else None
        stock_init(self, *args, **kwargs)
        if test_cfg is not None:
            self.test_cfg = self.bbox_head.test_cfg = test_cfg
            HeadOptions(self.bbox_head).check()

    return init


def _wrap_two_stage_init(stock_init: Callable[..., None]) -> Callable[..., None]:
    """Record a stock RPN on the RoI head, since mmdeploy exports need an RPN twin too."""

    @functools.wraps(stock_init)
    def init(self: TwoStageDetector, *args: object, **kwargs: Any) -> None:
        stock_init(self, *args, **kwargs)
        has_twin = isinstance(getattr(self, 'roi_head', None), Declarations)
        if has_twin and self.with_rpn and twin_of(type(self.rpn_head)):
            setattr(self.roi_head, STOCK_RPN, type(self.rpn_head).__name__)

    return init


def _check_stock_tta(wrapper: nn.Module, cfg: Mapping[str, Any] | None) -> None:
    if getattr(wrapper, 'keeps_postproc_options', False):
        return
    lost = ['tta_cfg.postproc'] if _has_options(cfg) else []
    for head in find_heads(wrapper.module):
        lost += lost_in_stock_merge(HeadOptions(head).options(), cfg)
    if lost:
        raise OptionError(
            f'{type(wrapper).__name__} merges the views with plain NMS and would lose '
            f"{', '.join(dict.fromkeys(lost))}. Set tta_model = dict(type='PostProcTTAModel')"
        )
