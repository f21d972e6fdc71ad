"""The one pass of the network."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ... import runtime
from ...errors import InputError
from ...heads.asking import find_heads
from ...heads.processor import PostProcessor
from ...runtime.common import ANY_CLASS, OBJECT
from ...runtime.ranks import Ranks
from .identity import source_of
from .probe import Probe
from .store import Image, Manifest, Store

#: About how many images a shard holds, and so the most work that a killed rank must do again.
_SHARD_IMAGES = 32


def collect(
    config: Any, detector: Any, split: runtime.Split, folder: Path, ranks: Ranks, progress: bool
) -> Store:
    """Predict the images that the store lacks. It is whole when this returns on any rank."""
    head = next(iter(find_heads(detector).values()))
    manifest = Manifest(
        source_of(config, detector, split, PostProcessor(head).options()),
        _class_names(split, head.num_classes),
        len(split.samples),
        # Whole batches, as padding makes an image's outputs depend on the others in its batch.
        max(_SHARD_IMAGES // split.batch_size, 1) * split.batch_size,
    )
    store = Store.prepare(folder, manifest)
    missing = [shard for shard in range(store.shard_count) if not store.has(shard)]
    ranks.wait()  # no rank may write before all have seen the same gaps
    own = missing[ranks.rank :: ranks.size]
    if own:
        indices = [index for shard in own for index in store.images_of(shard)]
        images = _predict(detector, split, indices, ranks)
        title = 'Collecting' + f' on each of {ranks.size} ranks' * (ranks.size > 1)
        hidden = ranks.rank > 0 or not progress
        with tqdm(desc=title, total=len(indices), unit='image', disable=hidden) as bar:
            for shard in own:
                done = []
                for _ in store.images_of(shard):
                    done.append(next(images))
                    bar.update()
                store.write(shard, done)
    ranks.wait()
    if ranks.rank == 0:
        store.drop_partial_files()
    return store


def _predict(
    detector: Any, split: runtime.Split, indices: Sequence[int], ranks: Ranks
) -> Iterator[Image]:
    ids = [sample.coco_id for sample in split.samples]
    has_ids = all(isinstance(each, int) for each in ids)
    order = np.argsort(np.argsort(ids, kind='stable')) if has_ids else range(len(ids))
    probe, done = Probe(detector), 0
    for results in probe.asked(split.predict(detector, indices, ranks.device)):
        batch = indices[done : done + len(results)]
        truths, candidates = [split.samples[i].truth for i in batch], probe.candidates(results)
        reach = probe.reach(candidates, truths)
        yield from map(Image, candidates, truths, reach, (order[index] for index in batch))
        done += len(results)


def _class_names(split: runtime.Split, classes: int) -> list[str]:
    names = list(split.class_names or map(str, range(classes)))
    if len(names) != classes:
        raise InputError(f'the head has {classes} classes, but the data set has {len(names)}')
    for path, (boxes, labels, kinds), _ in split.samples:
        lowest = np.where(kinds == OBJECT, 0, ANY_CLASS)
        if not (np.isfinite(boxes).all() and ((lowest <= labels) & (labels < classes)).all()):
            raise InputError(
                f'the ground truth of {path} needs finite boxes and labels from 0 to {classes - 1}'
            )
    return names
