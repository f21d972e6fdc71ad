_base_ = 'toy_fcos.py'
data = dict(
    test=dict(
        type='CocoDataset',
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(
                type='MultiScaleFlipAug',
                scale_factor=1.0,
                transforms=[
                    dict(type='Resize', keep_ratio=True),
                    dict(type='Normalize', mean=[128] * 3, std=[64] * 3, to_rgb=False),
                    dict(type='ImageToTensor', keys=['img']),
                    dict(type='RandomFlip'),
                    dict(type='Collect', keys=['img']),
                ],
            ),
        ],
    )
)
evaluation = dict(metric='bbox')
runner = dict(type='EpochBasedRunner', max_epochs=1)  # tools/test.py asks for one
