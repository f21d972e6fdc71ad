# The stock detections and masks, faster.
# mmcv 1 has no `mmdet::`, so the path is looked up.
_base_ = (
    __import__('mmdet').__path__[0]
    + '/.mim/configs/cascade_rcnn/cascade_mask_rcnn_r50_fpn_1x_coco.py'
)
custom_imports = dict(imports=['mmdet_postproc'], allow_failed_imports=False)
model = dict(rpn_head=dict(type='PostProcRPNHead'), roi_head=dict(type='PostProcCascadeRoIHead'))
