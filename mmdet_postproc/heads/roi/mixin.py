"""``PostProcRoIMixin``."""

from __future__ import annotations

from typing import Any, Callable

from ...stack import MMDET2
from ..bases import Mixing
from ..declarations import Declarations
from .families import RoI

if MMDET2:
    from ...views.mmdet2 import merge_roi_views


def _by_family(name: str) -> Callable[..., Any]:
    """The family's method of this name where it has one, and else the stock head's."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        own = getattr(self.postproc_profile.family(self), name, None)
        return (own or getattr(self.postproc_stock(), name))(*args, **kwargs)

    return method


class PostProcRoIMixin(Declarations, metaclass=Mixing):
    """Takes over an RoI head's post-processing. List it among the bases, in any position.

    ``test_cfg.rcnn`` configures it. Override ``postproc_decode`` for a box coding of your own.
    """

    postproc_kind = RoI
    merge_trident_bboxes = _by_family('merge_trident_bboxes')

    if MMDET2:
        simple_test = _by_family('predict')

        def aug_test(self, *args: Any, **kwargs: Any) -> Any:
            return merge_roi_views(self, *args, **kwargs)

    else:
        predict = _by_family('predict')
        predict_bbox = _by_family('predict_bbox')
