# The part that mmdet 2 and mmdet 3 spell alike: a two-level FCOS on a thin, shortened ResNet.
model = dict(
    type='FCOS',
    backbone=dict(
        type='ResNet',
        depth=18,
        stem_channels=16,
        base_channels=16,
        num_stages=3,
        strides=(1, 2, 2),
        dilations=(1, 1, 1),
        out_indices=(1, 2),
        norm_eval=False,
    ),
    neck=dict(
        type='FPN',
        in_channels=[32, 64],
        out_channels=48,
        num_outs=2,
        norm_cfg=dict(type='BN'),
        act_cfg=dict(type='ReLU'),
    ),
    bbox_head=dict(
        type='FCOSHead',
        num_classes=48,
        in_channels=48,
        feat_channels=48,
        stacked_convs=1,
        strides=[8, 16],
        regress_ranges=((-1, 48), (48, 1e8)),
        # Group norm would tie the weights to the size of the small training scenes.
        norm_cfg=None,
        norm_on_bbox=True,
        centerness_on_reg=True,
        # Neighbours in a crowd share most of their area, so only the centre tells them apart.
        center_sampling=True,
        center_sample_radius=1.0,
        loss_bbox=dict(type='GIoULoss', loss_weight=2.0),
    ),
    test_cfg=dict(
        nms_pre=1000,
        min_bbox_size=0,
        score_thr=0.05,
        nms=dict(type='nms', iou_threshold=0.5),
        max_per_img=300,
    ),
)
