# The stock detections, faster.
_base_ = 'mmdet::retinanet/retinanet_r50_fpn_1x_coco.py'
custom_imports = dict(imports=['mmdet_postproc'], allow_failed_imports=False)
model = dict(bbox_head=dict(type='PostProcRetinaHead'))
