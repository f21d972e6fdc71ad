# The stock detections. Unlike the stock head, the twin also takes score_thr, nms and postproc.
_base_ = 'mmdet::dino/dino-4scale_r50_8xb2-12e_coco.py'
custom_imports = dict(imports=['mmdet_postproc'], allow_failed_imports=False)
model = dict(bbox_head=dict(type='PostProcDINOHead'))
