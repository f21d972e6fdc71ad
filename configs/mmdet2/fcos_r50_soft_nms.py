# Gaussian Soft-NMS.
_base_ = './fcos_r50.py'
model = dict(test_cfg=dict(nms=dict(_delete_=True, type='soft_nms', method='gaussian', sigma=0.5)))
