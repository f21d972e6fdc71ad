"""How the stock heads with prediction code of their own score and decode.

Each class is a layer that ``lineage`` slips in behind the plugin's user. The adapters extend those
whose stock methods have signatures of their own.
"""

from __future__ import annotations

from typing import Any, ClassVar, Mapping, Sequence

import torch
from mmdet.models.dense_heads.gfl_head import Integral
from torch import Tensor

from ..core.kernels.grid import expected_bins
from ..core.options import HeadTraits
from ..core.select import Field, Outputs
from .engine import Engine, Picks
from .lineage import layer_for

Defaults = ClassVar[Mapping[str, Any]]


def _by_level(values: Sequence[float], picks: Picks) -> Tensor:
    return torch.tensor(values, dtype=torch.float32).index_select(0, picks.levels)


@layer_for('GFLHead')
class GFL(Engine):
    postproc_activation = 'sigmoid'

    def postproc_decode(self, picks: Picks) -> Any:
        if type(self.integral) is Integral:
            bins = picks.preds.view(-1, self.reg_max + 1).numpy()
            distances = torch.from_numpy(expected_bins(bins)).view(-1, 4)
        else:
            distances = self.integral(picks.preds)
        centres = self.anchor_center(picks.priors)
        preds = distances * picks.strides[:, :1]
        return super().postproc_decode(picks._replace(priors=centres, preds=preds))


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
    postproc_defaults: Defaults = dict(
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
    postproc_defaults: Defaults = dict(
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
    postproc_defaults: Defaults = dict(factor_thr_key='conf_thr', topk_scope='image')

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
        buckets = [half.contiguous() for half in picks.preds.chunk(2, 1)]
        if len(picks.preds) == 0:  # the coder cannot reshape nothing
            return picks.priors, picks.preds[:, 0]
        return tuple(self.bbox_coder.decode(picks.priors, buckets, max_shape=picks.img_shape))

    def _postproc_generator(self) -> Any:
        return self.square_anchor_generator

    def _postproc_buckets(self, cls_maps: Sequence[Tensor], pairs: Any) -> Outputs:
        """Each level has a pair of maps: the buckets' logits and their offsets."""
        return self._postproc_outputs(cls_maps, [torch.cat(tuple(pair), 1) for pair in pairs])
