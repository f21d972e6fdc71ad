# The stock detections for 1,203 classes, without a box decoded for each RoI and class.
# mmcv 1 has no `mmdet::`, so the path is looked up.
_base_ = (
    __import__('mmdet').__path__[0]
    + '/.mim/configs/lvis/mask_rcnn_r50_fpn_sample1e-3_mstrain_1x_lvis_v1.py'
)
custom_imports = dict(imports=['mmdet_postproc'], allow_failed_imports=False)
model = dict(rpn_head=dict(type='PostProcRPNHead'), roi_head=dict(type='PostProcStandardRoIHead'))
