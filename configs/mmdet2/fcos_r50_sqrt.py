# The square root of the score, selected in mmdet's order: threshold and top-k on the class score.
_base_ = './fcos_r50.py'
model = dict(test_cfg=dict(postproc=dict(fusion='sqrt')))
