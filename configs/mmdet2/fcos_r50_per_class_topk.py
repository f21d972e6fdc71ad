# At most 20 detections of each class.
_base_ = './fcos_r50.py'
model = dict(test_cfg=dict(postproc=dict(max_per_class=20)))
