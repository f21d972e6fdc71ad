# For `tools/test.py --tta`: the image and its mirror, merged by weighted boxes fusion.
_base_ = './fcos_r50.py'
tta_model = dict(type='PostProcTTAModel', tta_cfg=dict(nms=dict(type='wbf')))
