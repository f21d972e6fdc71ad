"""The tuner's grid against pycocotools, on a generated store."""

from __future__ import annotations

import contextlib
import gc
import io
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Callable, Iterable, TypeVar

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mmdet_postproc.core.config.traits import HeadTraits
from mmdet_postproc.core.geometry import Geometry
from mmdet_postproc.core.instances import Instances
from mmdet_postproc.runtime.common import CROWD, OBJECT, Truth
from mmdet_postproc.tuning import Plan, Store, Trials, search, steps
from mmdet_postproc.tuning.collect.shards import SELECTED, Image, Manifest
from mmdet_postproc.tuning.score.objectives import F1, MeanAP
from mmdet_postproc.tuning.score.trials import Setting, changed
from mmdet_postproc.tuning.search.folds import Folds
from mmdet_postproc.tuning.search.grid import search_grid

from .timing import require_equal, row, table

START = dict(nms_pre=1000, score_thr=0.05, nms=dict(type='nms', iou_threshold=0.5), max_per_img=100)
# The grid's cell with the lowest threshold, at the usual IoU.
_CELL = changed(START, conf_thr=0.25)
_T = TypeVar('_T')


def generated_image(rng: np.random.Generator, classes: int, count: int, order: int) -> Image:
    """About 7 objects. Most candidates cluster on them, and score higher the better they fit."""
    objects = 1 + rng.poisson(6)
    sizes = np.exp(rng.uniform(np.log(16), np.log(300), (objects * 4, 2)))
    corners = rng.random((objects * 4, 2)) * (640 - sizes)
    kinds = np.where(rng.random(objects) < 0.03, CROWD, OBJECT).astype(np.int64)
    labels = rng.integers(classes, size=objects * 4)

    # Locations past the first `objects` attract candidates but have no object: false positives.
    near = np.where(rng.random(count) < 0.6, rng.integers(objects, size=count), -1)
    near[near < 0] = rng.integers(objects, objects * 4, size=np.count_nonzero(near < 0))
    clarity = rng.random(objects * 4) ** np.where(np.arange(objects * 4) < objects, 0.5, 6)
    error = rng.normal(0, 1, (count, 4)) * rng.uniform(0.02, 0.2, (count, 1))
    boxes = np.hstack((corners, corners + sizes))[near] + error * np.tile(sizes[near], 2)
    fit = np.exp(-3 * abs(error).mean(1))
    found = Instances(
        boxes.astype(np.float32),
        (0.05 + 0.95 * clarity[near] * fit * rng.uniform(0.6, 1, count)).astype(np.float32),
        np.where(rng.random(count) < 0.95, labels[near], (labels[near] + 1) % classes),
        (fit * rng.uniform(0.7, 1, count)).astype(np.float32),
        geometry=Geometry((640, 640)),
    )
    truth = Truth(np.hstack((corners, sizes))[:objects], labels[:objects], kinds)
    return Image(found, truth, np.full(objects, SELECTED), order)


def write_store(folder: Path, images: Iterable[Image], count: int, names: list[str]) -> Store:
    store, remaining = Store.prepare(folder, Manifest({}, names, count, 32)), iter(images)
    for shard in range(store.shard_count):
        store.write(shard, [next(remaining) for _ in store.images_of(shard)])
    return store


def generated_store(folder: Path, images: int, classes: int, candidates: int, seed: int) -> Store:
    rng = np.random.default_rng(seed)
    generated = (generated_image(rng, classes, candidates, index) for index in range(images))
    return write_store(folder, generated, images, [f'class {label}' for label in range(classes)])


def pycocotools_evaluation(trials: Trials, setting: Setting) -> COCOeval:
    """Loaded, and ready for ``evaluate``."""
    truth = COCO()
    objects: list[dict[str, object]] = []
    for shard in trials.store:
        images = np.repeat(shard.order, np.diff(shard.truth_starts))
        for image, box, label, kind in zip(*(a.tolist() for a in (images, *shard.truth))):
            annotation = dict(bbox=box, area=box[2] * box[3], iscrowd=int(kind != OBJECT))
            objects.append(dict(annotation, id=len(objects) + 1, image_id=image, category_id=label))
    truth.dataset = dict(
        info={},
        images=[dict(id=image) for image in trials.order.tolist()],
        categories=[dict(id=label) for label in range(trials.classes)],
        annotations=objects,
    )
    rows = np.concatenate(
        [
            np.column_stack(
                (np.full(len(found.scores), image), found.boxes, found.scores, found.labels)
            )
            for image, found in zip(trials.order, trials.detections(setting))
        ]
    )
    rows[:, 3:5] -= rows[:, 1:3]
    truth.createIndex()
    return COCOeval(truth, truth.loadRes(rows), 'bbox')


def _open(folder: Path) -> Trials:
    return Trials(Store(folder), HeadTraits(), START)


def _time_pycocotools(folder: Path) -> float:
    trials = _open(folder)
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = pycocotools_evaluation(trials, _CELL)
        start = time.perf_counter()
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
        seconds = time.perf_counter() - start
    ours = MeanAP().scorer(trials, trials.outcome(_CELL, coco=True))(np.ones(trials.images))[0]
    theirs = evaluation.stats[0]
    require_equal('tune', None if abs(ours - theirs) < 1e-9 else f'mAP {ours} and {theirs}')
    return seconds


def _time_tuner(folder: Path) -> tuple[float, float, float]:
    """Seconds for the grid and for a whole search, each from an unopened store, and peak GB."""
    search(_open(folder / 'warm-up'))
    axis = steps(0.25, 0.95, 0.05)
    plan, start = Plan(conf_thr=axis, nms_iou=axis), time.perf_counter()
    trials = _open(folder)
    search_grid(trials, F1(), plan, Folds(trials, plan.folds, plan.seed))
    del trials
    gc.collect()  # a store refers to itself, and would count twice towards the peak
    middle = time.perf_counter()
    search(_open(folder))
    return middle - start, time.perf_counter() - middle, _peak()


def _time_map_search(folder: Path) -> tuple[int, float, float]:
    """The number of settings, seconds, and peak GB."""
    search(_open(folder / 'warm-up'), Plan('map'))
    start = time.perf_counter()
    result = search(_open(folder), Plan('map'))
    return len(result.grid.cells), time.perf_counter() - start, _peak()


def _peak() -> float:
    unit = 1 if sys.platform == 'darwin' else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def _in_subprocess(function: Callable[[Path], _T], folder: Path) -> _T:
    """Run in a fresh process, to measure its peak memory. A spawned one would inherit ours."""
    with ProcessPoolExecutor(1, multiprocessing.get_context('forkserver')) as pool:
        return pool.submit(function, folder).result()


def run(quick: bool, sizes: tuple[int, ...] = (5_000, 50_000), seed: int = 0) -> None:
    """The tuner's 225 cells beside pycocotools' one, and the search for mAP."""
    table(
        'tune: 80 classes, 1,000 candidates an image',
        *('Images', 'pycocotools, 1 cell, s', '225 cells, s', "Of pycocotools' time"),
        *('225 cells, ms an image', 'Whole search, s', 'Peak memory, GB'),
    )
    for images in sizes[:1] if quick else sizes:
        with tempfile.TemporaryDirectory() as name:
            folder = generated_store(Path(name), images, 80, 1000, seed).folder
            generated_store(folder / 'warm-up', 8, 2, 50, seed)
            grid, whole, peak = _in_subprocess(_time_tuner, folder)
            # pycocotools keeps a record for each image, class and size: only the first case fits.
            peer = None
            if images == sizes[0]:
                peer, for_map = (
                    _in_subprocess(_time_pycocotools, folder),
                    _in_subprocess(_time_map_search, folder),
                )
        row(images, peer, grid, peer and f'{grid / peer:.0%}', 1e3 * grid / images, whole, peak)
    table(
        'tune --objective map, on all cores', 'Images', 'Settings', 'Search, s', 'Peak memory, GB'
    )
    row(sizes[0], *for_map)
