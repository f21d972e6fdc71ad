# The stock detections, faster.
# mmcv 1 has no `mmdet::`, so the path is looked up.
_base_ = (
    __import__('mmdet').__path__[0] + '/.mim/configs/fcos/fcos_r50_caffe_fpn_gn-head_1x_coco.py'
)
custom_imports = dict(imports=['mmdet_postproc'], allow_failed_imports=False)
model = dict(bbox_head=dict(type='PostProcFCOSHead'))
