"""Train the toy detector of ``mmdet-postproc demo`` and write its checkpoint.

Needs mmdet 3; the weights load on mmdet 2 as well. Takes about six minutes on one CPU thread.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from tqdm import trange

from mmdet_postproc import demo, runtime
from mmdet_postproc.demo import scenes

SEED = 1
SIDE = 160
BATCH_SIZE = 6
LEARNING_RATE = 6e-3


def make_batch(rng: np.random.Generator) -> dict[str, list]:
    """Fresh scenes for every step, so that there is no training set to overfit."""
    batch = [scenes.generate(rng, SIDE, SIDE) for _ in range(BATCH_SIZE)]
    truths = [
        InstanceData(bboxes=torch.from_numpy(scene.boxes), labels=torch.from_numpy(scene.labels))
        for scene in batch
    ]
    return dict(
        inputs=[torch.from_numpy(scene.image).permute(2, 0, 1) for scene in batch],
        data_samples=[DetDataSample(gt_instances=truth) for truth in truths],
    )


def train(steps: int) -> torch.nn.Module:
    torch.manual_seed(SEED)
    rng = np.random.default_rng(SEED)
    with runtime.quiet():
        detector = runtime.build_detector(runtime.load_config(demo.CONFIGS / 'mmdet3.py'))
        detector.init_weights()
    detector.to(memory_format=torch.channels_last).train()
    optimizer = torch.optim.AdamW(detector.parameters(), weight_decay=0.02)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, LEARNING_RATE, total_steps=steps, pct_start=0.15
    )
    progress = trange(steps, mininterval=5)
    for _ in progress:
        batch = detector.data_preprocessor(make_batch(rng), training=True)
        losses = detector(**batch, mode='loss')
        optimizer.zero_grad()
        torch.stack(list(losses.values())).sum().backward()
        torch.nn.utils.clip_grad_norm_(detector.parameters(), max_norm=5)
        optimizer.step()
        schedule.step()
        progress.set_postfix({name: loss.item() for name, loss in losses.items()}, refresh=False)
    return detector


def save(detector: torch.nn.Module, path: Path) -> None:
    """Write only tensors and strings, which every torch loads, with or without ``weights_only``."""
    weights = {
        name: tensor.half().contiguous() if tensor.is_floating_point() else tensor
        for name, tensor in detector.state_dict().items()
    }
    torch.save(dict(meta=dict(CLASSES=scenes.CLASSES), state_dict=weights), path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--steps', type=int, default=8500)
    parser.add_argument('--out', type=Path, default=demo.CHECKPOINT)
    args = parser.parse_args()
    save(train(args.steps), args.out)


if __name__ == '__main__':
    main()
