"""The mixin that an RoI head gives to its last box head. No config names it."""

from __future__ import annotations

import functools
from typing import Any

from ...stack import MMDET2
from ..bases import Mixing
from ..declarations import Declarations
from ..dispatch import plugin_method
from .box_families import Boxes


class BoxMixin(Declarations, metaclass=Mixing):
    postproc_kind = Boxes

    if MMDET2:
        get_bboxes = plugin_method('get_bboxes')
        onnx_export = plugin_method('onnx_export')
    else:
        predict_by_feat = plugin_method('predict_by_feat')
        _predict_by_feat_single = plugin_method('_predict_by_feat_single')

    #: Set past ``nn.Module``, which would make the parent a child of its own child.
    roi_head: Any

    @property
    def test_cfg(self) -> Any:
        return self.roi_head.test_cfg

    def __reduce_ex__(self, protocol: Any) -> tuple:
        """The class has no name that pickle could look up."""
        return _blank, (type(self).__bases__[0], type(self.roi_head)), vars(self)


def last_box_head(roi_head: Any) -> Any:
    """It gets the mixin here, if it lacks it: users also replace a box head after building."""
    head = roi_head.bbox_head
    head = head[-1] if hasattr(head, '__len__') else head
    if not isinstance(head, BoxMixin):
        head.__class__ = _mixed(head.__class__, roi_head.__class__)
        vars(head)['roi_head'] = roi_head
    return head


@functools.lru_cache(maxsize=None)
def _mixed(box_class: type, roi_class: Any) -> type:
    """What the RoI head's class declares holds for its box head."""
    body = dict(__module__=__name__, postproc_defaults=roi_class.postproc_profile.defaults)
    if roi_class.postproc_activation is not None:
        body.update(postproc_activation=roi_class.postproc_activation)
    if roi_class.postproc_decode is not Declarations.postproc_decode:
        body.update(postproc_decode=lambda self, picks: self.roi_head.postproc_decode(picks))
    return type(box_class.__name__, (box_class, BoxMixin), body)


def _blank(box_class: type, roi_class: type) -> Any:
    return object.__new__(_mixed(box_class, roi_class))
