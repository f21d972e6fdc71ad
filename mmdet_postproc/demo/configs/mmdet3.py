_base_ = 'toy_fcos.py'
default_scope = 'mmdet'
model = dict(data_preprocessor=dict(type='DetDataPreprocessor', mean=[128] * 3, std=[64] * 3))
test_dataloader = dict(
    batch_size=1,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(
        type='CocoDataset',
        test_mode=True,
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(type='Resize', scale_factor=1.0, keep_ratio=True),
            dict(type='PackDetInputs'),
        ],
    ),
)
test_evaluator = dict(type='CocoMetric', metric='bbox')
test_cfg = dict(type='TestLoop')
visualizer = dict(type='DetLocalVisualizer')
