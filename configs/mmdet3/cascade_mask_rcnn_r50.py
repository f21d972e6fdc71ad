# The stock detections and masks, faster.
_base_ = 'mmdet::cascade_rcnn/cascade-mask-rcnn_r50_fpn_1x_coco.py'
custom_imports = dict(imports=['mmdet_postproc'], allow_failed_imports=False)
model = dict(rpn_head=dict(type='PostProcRPNHead'), roi_head=dict(type='PostProcCascadeRoIHead'))
