"""``PostProcRoIMixin``."""

from __future__ import annotations

from typing import Any, Callable

from torch import nn

from ...stack import MMDET2
from ..bases import MixinMeta
from ..declarations import Declarations
from .families import RoI

if MMDET2:
    from ...views.mmdet2 import merge_roi_views


def _family_method(name: str) -> Callable[..., object]:
    """Create a method that calls the family's ``name``, or else the stock head's."""

    def method(self: nn.Module, *args: object, **kwargs: object) -> object:
        replacement = getattr(self.postproc_profile.family(self), name, None)
        return (replacement or getattr(self.postproc_stock(), name))(*args, **kwargs)

    return method


class PostProcRoIMixin(Declarations, metaclass=MixinMeta):
    """Replaces an RoI head's post-processing. List it among the bases, in any position.

    It takes no constructor arguments: ``test_cfg.rcnn`` configures it. Override ``postproc_decode``
    for a custom box coding. See ``Declarations`` for that method and the class attributes.
    """

    postproc_kind = RoI
    merge_trident_bboxes = _family_method('merge_trident_bboxes')

    if MMDET2:
        simple_test = _family_method('predict')

        def aug_test(self, *args: Any, **kwargs: Any) -> list:
            return merge_roi_views(self, *args, **kwargs)

    else:
        predict = _family_method('predict')
        predict_bbox = _family_method('predict_bbox')
