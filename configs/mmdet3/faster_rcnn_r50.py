# The stock detections, faster.
_base_ = 'mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py'
custom_imports = dict(imports=['mmdet_postproc'], allow_failed_imports=False)
model = dict(rpn_head=dict(type='PostProcRPNHead'), roi_head=dict(type='PostProcStandardRoIHead'))
