# The stock detections, faster.
_base_ = 'mmdet::fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py'
custom_imports = dict(imports=['mmdet_postproc'], allow_failed_imports=False)
model = dict(bbox_head=dict(type='PostProcFCOSHead'))
