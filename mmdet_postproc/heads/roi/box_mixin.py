"""The mixin that an RoI head gives to its last box head. No config names it."""

from __future__ import annotations

import functools
from typing import Any, Mapping

from torch import nn

from ...stack import MMDET2
from ..bases import MixinMeta
from ..declarations import Declarations
from ..dispatch import plugin_method
from .box_families import Boxes


class BoxMixin(Declarations, metaclass=MixinMeta):
    postproc_kind = Boxes

    if MMDET2:
        get_bboxes = plugin_method('get_bboxes')
        onnx_export = plugin_method('onnx_export')
    else:
        predict_by_feat = plugin_method('predict_by_feat')
        _predict_by_feat_single = plugin_method('_predict_by_feat_single')

    #: Stored in ``__dict__``, since ``nn.Module`` would register the parent as a submodule.
    roi_head: nn.Module

    @property
    def test_cfg(self) -> Mapping[str, Any] | None:
        return self.roi_head.test_cfg

    def __reduce_ex__(self, protocol: object) -> tuple:
        """Support pickling, which cannot look up the generated class by name."""
        return _new_box_head, (type(self).__bases__[0], type(self.roi_head)), vars(self)


def last_box_head(roi_head: nn.Module) -> nn.Module:
    """Return the last box head, adding the mixin on demand: users may replace it after building."""
    head = roi_head.bbox_head
    head = head[-1] if hasattr(head, '__len__') else head
    if not isinstance(head, BoxMixin):
        head.__class__ = _class_with_mixin(head.__class__, roi_head.__class__)
        vars(head)['roi_head'] = roi_head
    return head


@functools.lru_cache(maxsize=None)
def _class_with_mixin(box_class: type, roi_class: type[nn.Module]) -> type:
    """Create a box head class that inherits the RoI head's ``postproc_*`` declarations."""
    body = dict(__module__=__name__, postproc_defaults=roi_class.postproc_profile.defaults)
    if roi_class.postproc_activation is not None:
        body.update(postproc_activation=roi_class.postproc_activation)
    if roi_class.postproc_decode is not Declarations.postproc_decode:
        body.update(postproc_decode=lambda self, picks: self.roi_head.postproc_decode(picks))
    return type(box_class.__name__, (box_class, BoxMixin), body)


def _new_box_head(box_class: type, roi_class: type) -> nn.Module:
    return object.__new__(_class_with_mixin(box_class, roi_class))
