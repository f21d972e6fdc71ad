"""How the stock heads with prediction code of their own score and decode.

Each class is a layer that ``lineage`` slips in behind the plugin's user. The adapters extend those
whose stock methods have signatures of their own.
"""

from __future__ import annotations

from typing import Any, ClassVar, Mapping, Sequence

import torch
from mmdet.models.dense_heads.gfl_head import Integral
from torch import Tensor

from ..core.options import HeadTraits
from ..core.select import Field, Outputs
from .coders import decode_boxes, decode_buckets, integral
from .engine import Engine, Picks
from .lineage import layer_for


def _by_level(values: Sequence[float], picks: Picks) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device='cpu').index_select(0, picks.levels)


@layer_for('GFLHead')
class GFL(Engine):
    postproc_activation = 'sigmoid'

    def postproc_decode(self, picks: Picks) -> Any:
        if type(self.integral) is Integral:
            distances = integral(picks.preds, self.reg_max + 1)
        else:
            distances = self.integral(picks.preds)
        centres, preds = self.anchor_center(picks.priors), distances * picks.strides[:, :1]
        return decode_boxes(self.bbox_coder, centres, preds, picks.img_shape)


@layer_for('TOODHead')
class TOOD(Engine):
    postproc_activation = 'none'

    def postproc_decode(self, picks: Picks) -> Any:
        return picks.preds * picks.strides[:, :1]


@layer_for('FoveaHead')
class Fovea(Engine):
    postproc_activation = 'sigmoid'

    def postproc_decode(self, picks: Picks) -> Any:
        edges = _by_level(self.base_edge_list, picks)
        return self._bbox_decode(picks.priors, picks.preds, edges, picks.img_shape)


@layer_for('RepPointsHead')
class RepPoints(Engine):
    def postproc_decode(self, picks: Picks) -> Any:
        return self._bbox_decode(picks.priors, picks.preds, picks.strides[:, :1], picks.img_shape)


@layer_for('PAAHead')
class PAA(Engine):
    postproc_activation = 'sigmoid'
    postproc_defaults: ClassVar[Mapping[str, Any]] = dict(
        fusion='sqrt',
        threshold_on='fused',
        topk_on='fused',
        topk_scope='priors',
        drops_empty_boxes=False,
    )

    def postproc_traits(self, has_factor: bool | None = None) -> HeadTraits:
        traits = super().postproc_traits(has_factor)
        return traits._replace(voting='paa') if self.with_score_voting else traits


class YOLOX(Engine):
    postproc_activation = 'sigmoid'
    postproc_defaults: ClassVar[Mapping[str, Any]] = dict(
        multi_label=False,
        threshold_on='fused',
        topk_on='fused',
        inclusive=True,
        drops_empty_boxes=False,
    )

    def postproc_decode(self, picks: Picks) -> Any:
        return self._bbox_decode(torch.cat((picks.priors, picks.strides), 1), picks.preds)


class YOLOV3(Engine):
    postproc_activation = 'sigmoid'
    postproc_defaults: ClassVar[Mapping[str, Any]] = dict(
        factor_thr_key='conf_thr', topk_scope='image'
    )

    @property
    def cls_out_channels(self) -> int:
        return self.num_classes

    def postproc_decode(self, picks: Picks) -> Any:
        preds = torch.cat((picks.preds[:, :2].sigmoid(), picks.preds[:, 2:]), 1)
        strides = _by_level(self.featmap_strides, picks)[:, None]
        return self.bbox_coder.decode(picks.priors, preds, strides)

    def _postproc_packed(self, maps: Sequence[Tensor]) -> Outputs:
        """A prior's channels are four for the box, the objectness, and then the classes."""
        cls, preds, factor = (Field(maps, s) for s in (slice(5, None), slice(4), slice(4, 5)))
        return Outputs(cls, preds, factor, self.num_attrib)


class SABL(Engine):
    def postproc_decode(self, picks: Picks) -> Any:
        return decode_buckets(self.bbox_coder, picks.priors, picks.preds, picks.img_shape)

    def _postproc_generator(self) -> Any:
        return self.square_anchor_generator

    def _postproc_buckets(self, cls_maps: Sequence[Tensor], pairs: Any) -> Outputs:
        """Each level has a pair of maps: the buckets' logits and their offsets."""
        return self._postproc_outputs(cls_maps, [torch.cat(tuple(pair), 1) for pair in pairs])
