# The order of the FCOS authors' code: threshold on the class score, top-k on the fused one.
_base_ = './fcos_r50.py'
model = dict(test_cfg=dict(postproc=dict(fusion='sqrt', topk_on='fused')))
