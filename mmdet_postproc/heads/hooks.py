"""Names of the head methods (hooks) through which the installed mmdet post-processes."""

from typing import TYPE_CHECKING

from ..stack import MMDET2

if MMDET2 and not TYPE_CHECKING:
    from mmdet.models.builder import HEADS as REGISTRY
else:
    from mmdet.registry import MODELS as REGISTRY

# From outermost to innermost. The comments give each hook's input.
PREDICT = 'simple_test' if MMDET2 else 'predict'  # features
BATCH = 'get_bboxes' if MMDET2 else 'predict_by_feat'  # the network's outputs for a batch
IMAGE = '_get_bboxes_single' if MMDET2 else '_predict_by_feat_single'  # those for one image
FINISH = '_bbox_post_process'  # the decoded candidates of one image
FINISH_MASKS = '_bbox_mask_post_process'  # the same on RTMDet-Ins, which also draws masks
HOOKS = (BATCH, IMAGE, FINISH)
METAS = 'img_metas' if MMDET2 else 'batch_img_metas'  # the argument of BATCH
#: The arguments of FINISH.
FINISH_PARAMETERS: 'tuple[str, ...]' = ('results', 'cfg', 'rescale', 'with_nms', 'img_meta')
if MMDET2:
    FINISH_PARAMETERS = (
        *('mlvl_scores', 'mlvl_labels', 'mlvl_bboxes', 'scale_factor'),
        *('cfg', 'rescale', 'with_nms', 'mlvl_score_factors'),
    )

__all__ = ['REGISTRY']
