# The order of torchvision and detectron2: threshold and top-k on the fused score.
_base_ = './fcos_r50.py'
model = dict(
    test_cfg=dict(
        score_thr=0.2, postproc=dict(fusion='sqrt', threshold_on='fused', topk_on='fused')
    )
)
