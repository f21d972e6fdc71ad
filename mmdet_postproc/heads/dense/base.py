"""The base of the dense families, which scores and decodes as ``BaseDenseHead`` does."""

# ruff: noqa: RUF012  (the base class declares these as class variables)

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, ClassVar, Sequence

import numpy as np
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from torch import Tensor, nn

from ...core.select import Field, Outputs, Selected
from ...stack import MMDET2
from ..calls import SETTINGS, Call, Parameters
from ..coders import boxes_by_kernel, decode_boxes
from ..family import Activation, Family, Picks, Priors
from ..hooks import BATCH, FINISH, FINISH_PARAMETERS, HOOKS, IMAGE, METAS
from ..tensors import map_tensors
from .priors import RegularPriors, priors_for

if TYPE_CHECKING:
    from mmengine.structures import InstanceData


def signatures(
    batch: str = 'cls_scores bbox_preds score_factors',
    image: str = 'cls_score_list bbox_pred_list score_factor_list',
    priors_and_meta: str = 'mlvl_priors img_meta',
) -> dict[str, Parameters]:
    """Build the hook signatures from mmdet's space-separated parameter names."""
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
    finish_hooks = [FINISH]
    #: 'sigmoid' or 'none' where the stock head never looks at ``use_sigmoid_cls``.
    fixed_activation: ClassVar[str | None] = None
    #: Whether the single-image hook differs from ``BaseDenseHead``'s, so that only the stock
    #: head's batch loop can call it.
    needs_stock_loop: ClassVar[bool] = False

    def stock_activation(self) -> Activation:
        if self.fixed_activation is not None:
            return self.fixed_activation
        loss: nn.Module = getattr(self.head, 'loss_cls', None)  # mmdet 3.3.0's SSDHead has none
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

    def priors(self, call: Call, outputs: Outputs) -> Sequence[Priors]:
        return [priors_for(self.head.prior_generator, outputs, call.priors)] * len(call.metas)

    def decode(self, picks: Picks) -> Tensor:
        return decode_boxes(self.head.bbox_coder, picks.priors, picks.preds, picks.img_shape)

    def decode_arrays(
        self, selected: Selected, priors: Priors, img_shape: Sequence[int]
    ) -> np.ndarray | None:
        if type(self).decode is not Dense.decode or not isinstance(priors, RegularPriors):
            return None
        coder = self.head.bbox_coder
        return boxes_by_kernel(coder, priors.array_at(selected), selected.preds, img_shape)

    def predict_per_image(
        self, call: Call, stock: Callable[[], list[InstanceData | tuple]]
    ) -> list[InstanceData | tuple]:
        # mmdet makes the priors in the maps' dtype, and half precision would round them.
        outputs = map_tensors(Tensor.float, call.outputs)
        kwargs = {METAS: call.metas, 'cfg': call.cfg, 'rescale': call.rescale, **call.extra_kwargs}
        if not call.with_nms:
            kwargs['with_nms'] = False  # only if needed: SABL on mmdet 2 has no such argument
        if self.needs_stock_loop:
            return getattr(self.head.postproc_stock(), BATCH)(*outputs, **kwargs)
        return getattr(BaseDenseHead, BATCH)(self.head, *self.loop_outputs(outputs), **kwargs)

    def loop_outputs(self, outputs: list[Any]) -> list[Sequence[Tensor] | None]:
        """The class, box and factor maps, for ``BaseDenseHead``'s loop."""
        return outputs
