"""``postproc.voting``: moving each detection to the weighted mean of the candidates around it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Mapping, Sequence

from ..config import values
from ..instances import Instances
from ..kernels.vote import PAA_SIGMA, vote
from .base import (
    Context,
    Stage,
    StageConfig,
    TensorContext,
    UnderTTA,
    check_pair_budget,
    pair_budget,
    require_axis_aligned,
)

if TYPE_CHECKING:
    from torch import Tensor

#: Each method, with its default ``voting_iou``.
VOTING_IOU = {'score': 0.8, 'paa': 0.01}


@dataclass(frozen=True)
class Voting(Stage):
    """Candidates of the same class above ``iou`` vote by score; for 'paa', also by their IoU."""

    method: str
    iou: float

    keys = ('voting', 'voting_iou')
    under_tta = UnderTTA.EITHER
    uses_lower_scored_boxes = True
    moves_boxes = 'voting'

    @classmethod
    def parse(cls, config: StageConfig) -> Voting | None:
        method = config.postproc.get('voting', config.head.voting)  # here None means no voting
        if method is not None and method is not False:
            values.choice(config.option('voting')[0], method, [*VOTING_IOU, 'none'])
        if method in VOTING_IOU:
            return cls(method, values.fraction(*config.option('voting_iou', VOTING_IOU[method])))
        key, iou = config.option('voting_iou')
        if iou is not None:
            values.refuse(key, iou, f'it needs voting, one of {", ".join(VOTING_IOU)}')
        return None

    def describe(self, names: Sequence[str]) -> dict[str, str]:
        return {'voting': f'{self.method}, voting_iou={self.iou:g}'}

    def summary(self, names: Mapping[int, str]) -> dict[str, str]:
        is_paa = self.method == 'paa'
        return {'voting': 'PAA box voting' if is_paa else f'box voting from IoU {self.iou:g}'}

    def apply(self, instances: Instances, context: Context) -> Instances:
        voters, budget = context.candidates, pair_budget()
        require_axis_aligned(voters, f'voting={self.method!r}')
        rows = voters.indices.searchsorted(instances.indices)
        columns = voters.boxes, voters.scores, voters.labels
        boxes = vote(instances.boxes, rows, *columns, budget, self.iou, self.method == 'paa')
        check_pair_budget(budget)
        return instances.replace(boxes=boxes)

    def apply_tensors(self, instances: Instances, context: TensorContext) -> Instances:
        import torch

        from ..tensor_ops.overlap import BoxColumns, over_neighbours
        from ..tensor_ops.rows import with_padding_row

        def weighted_sum(ious: Tensor, values: Tensor, *_: Tensor) -> Tensor:
            weights = (ious > self.iou).float()
            if self.method == 'paa':
                weights = weights * ((1 - ious) * (ious - 1) / PAA_SIGMA).exp()
            return weights @ values

        voters, rows = context.candidates, with_padding_row(instances.indices)
        voter_boxes, scores = (
            BoxColumns.of(voters.boxes, voters.labels),
            voters.scores.relu()[:, None],
        )
        values = torch.cat((voters.boxes * scores, scores), 1)
        sums = over_neighbours(weighted_sum, voter_boxes.at(rows), voter_boxes, values)
        unmoved = voters.boxes.index_select(0, rows)
        boxes = torch.where(sums[:, 4:] > 0, sums[:, :4] / sums[:, 4:], unmoved)
        return instances.replace(boxes=boxes[:-1])
