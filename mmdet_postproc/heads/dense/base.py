"""How ``BaseDenseHead`` scores and decodes, which every dense family starts from."""

# ruff: noqa: RUF012  (the base class declares these as class variables)

from __future__ import annotations

from typing import Any, Callable, ClassVar, Sequence

from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from torch import Tensor

from ...core.select import Field, Outputs, Selected
from ...stack import MMDET2
from ..calls import SETTINGS, Call, Parameters
from ..coders import boxes_by_kernel, decode_boxes
from ..family import Family, Picks
from ..hooks import BATCH, FINISH, FINISH_PARAMETERS, HOOKS, IMAGE, METAS
from ..tensors import each_tensor
from .priors import Regular, priors_for


def signatures(
    batch: str = 'cls_scores bbox_preds score_factors',
    image: str = 'cls_score_list bbox_pred_list score_factor_list',
    priors_and_meta: str = 'mlvl_priors img_meta',
) -> dict[str, Parameters]:
    """From mmdet's names for the outputs of a batch and of one image, and for what follows."""
    return {
        BATCH: Parameters((*batch.split(), METAS, *SETTINGS)),
        IMAGE: Parameters((*image.split(), *priors_and_meta.split(), *SETTINGS)),
        FINISH: Parameters(FINISH_PARAMETERS),
    }


class Dense(Family):
    package = 'mmdet.models.dense_heads'
    mixin = 'PostProcMixin'
    bases = ['base_dense_head.BaseDenseHead']
    replaces = [*HOOKS]
    parameters = signatures()
    unread_keys = ['min_bbox_size'] if MMDET2 else []
    finishers = [FINISH]
    #: 'sigmoid' or 'none' where the stock head never looks at ``use_sigmoid_cls``.
    fixed_activation: ClassVar[str | None] = None
    #: Its hook for one image takes other outputs than ``BaseDenseHead``'s, so only its own loop
    #: can call it.
    has_own_loop: ClassVar[bool] = False

    def stock_activation(self) -> Any:
        if self.fixed_activation is not None:
            return self.fixed_activation
        loss: Any = getattr(self.head, 'loss_cls', None)  # mmdet 3.3.0's SSDHead has none
        if not MMDET2 and getattr(loss, 'custom_cls_channels', False):
            return loss.get_activation
        return 'sigmoid' if getattr(self.head, 'use_sigmoid_cls', True) else 'softmax'

    def outputs(self, *outputs: Any) -> Outputs:
        cls, preds, factors = outputs
        has_factor = factors is not None and len(factors) > 0 and factors[0] is not None
        return Outputs(
            Field(cls),
            Field(preds),
            Field(factors) if has_factor else None,
            self.head.cls_out_channels,
            self.activation(),
            getattr(self.head, 'num_classes', None),
        )

    def priors(self, call: Call, outputs: Outputs) -> Sequence[Any]:
        return [priors_for(self.head.prior_generator, outputs, call.priors)] * len(call.metas)

    def decode(self, picks: Picks) -> Any:
        return decode_boxes(self.head.bbox_coder, picks.priors, picks.preds, picks.img_shape)

    def decode_arrays(self, selected: Selected, priors: Any, img_shape: Any) -> Any:
        if type(self).decode is not Dense.decode or not isinstance(priors, Regular):
            return None
        coder = self.head.bbox_coder
        return boxes_by_kernel(coder, priors.array_at(selected), selected.preds, img_shape)

    def image_by_image(self, call: Call, stock: Callable[[], list[Any]]) -> list[Any]:
        # mmdet makes the priors in the maps' type, and half precision would round them.
        outputs = each_tensor(Tensor.float, call.outputs)
        keys = {METAS: call.metas, 'cfg': call.cfg, 'rescale': call.rescale, **call.more}
        if not call.with_nms:
            keys['with_nms'] = False  # only if needed: SABL on mmdet 2 has no such argument
        if self.has_own_loop:
            return getattr(self.head.postproc_stock(), BATCH)(*outputs, **keys)
        return getattr(BaseDenseHead, BATCH)(self.head, *self.loop_outputs(outputs), **keys)

    def loop_outputs(self, outputs: list[Any]) -> list[Any]:
        """The class, box and factor maps, for ``BaseDenseHead``'s loop."""
        return outputs
