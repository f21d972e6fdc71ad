# The stock detections for 1,203 classes, without a box decoded for each RoI and class.
_base_ = 'mmdet::lvis/mask-rcnn_r50_fpn_sample1e-3_ms-1x_lvis-v1.py'
custom_imports = dict(imports=['mmdet_postproc'], allow_failed_imports=False)
model = dict(rpn_head=dict(type='PostProcRPNHead'), roi_head=dict(type='PostProcStandardRoIHead'))
