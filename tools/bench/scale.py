"""Large and awkward inputs, the ensemble command, and the first prediction of a process."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path
from typing import Any, Callable

import numpy as np
import torch
from ensemble_boxes import weighted_boxes_fusion

from mmdet_postproc import ops

from . import rows, zoo
from .heads import FULL_SIZE
from .masks import HEAD as MASK_HEAD
from .options import other_scan
from .scenes import clustered_boxes, head_outputs
from .timing import Setup, race, require_equal, row, table, times

_METHODS: dict[str, Any] = {
    'nms': dict(iou_threshold=0.5),
    'soft_nms': dict(method='gaussian'),
    'matrix_nms': {},
    'wbf': {},
}
_FIRST_PREDICTION = """
import time, torch
from bench import scenes, zoo
head = zoo.build_twin('FCOSHead')
outputs = scenes.head_outputs(head, (320, 320), 7, 0)
start = time.perf_counter()
zoo.predict(head, outputs, [zoo.meta(320, 320)])
print(time.perf_counter() - start)
"""


def _boxes(kind: str, count: int, seed: int) -> tuple[np.ndarray, ...]:
    boxes, scores, labels = clustered_boxes(count, seed, 13_204 if 'classes' in kind else 1)
    if kind == 'all identical':
        boxes[:] = boxes[0]
    elif kind == 'one huge box':
        boxes[0], scores[0] = (0, 0, 1e7, 1e7), 1
    return boxes, scores, labels


def _nms_case(kind: str, method: str, seed: int, count: int) -> Callable[[], Any]:
    boxes, scores, labels = _boxes(kind, count, seed)
    cfg = dict(_METHODS[method], type=method)
    run = partial(ops.batched_nms, boxes, scores, labels, cfg)
    # No peer gets through these sizes. Swapped axes and a reversed order build another index.
    other, _ = ops.batched_nms(boxes[::-1, [1, 0, 3, 2]], scores[::-1], labels[::-1], cfg)
    same = np.array_equal(run()[0][:, 4], other[:, 4])
    require_equal(f'{kind}, {method}', None if same else 'the scores depend on the index')
    return run


def _head_case(flat: bool, seed: int, size: tuple[int, int], classes: int) -> Callable[[], Any]:
    cfg = dict(score_thr=0)
    head = zoo.build_twin('FCOSHead', cfg, num_classes=classes, in_channels=1)
    outputs = head_outputs(head, size, 60, seed)
    if flat:
        outputs = (list(map(torch.zeros_like, outputs[0])), *outputs[1:])
    run = partial(zoo.predict, head, outputs, [zoo.meta(*size)])
    with other_scan():
        expected = zoo.unpack(run()[0])
    require_equal(f'{classes} classes', zoo.mismatch(zoo.unpack(run()[0]), expected))
    return run


def _peak_megabytes(run: Callable[[], Any]) -> float:
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def stress(setup: Setup) -> None:
    """How time and memory grow when the input grows tenfold."""
    columns = ('Input', 'A tenth, ms', 'Full, ms', 'Growth', 'Peak MB at full size')
    table('Ten times the usual size', *columns)
    count, size = (5_000, (32, 32)) if setup.quick else (500_000, FULL_SIZE)
    cases: dict[str, tuple[Callable[[int], Callable[[], Any]], int]] = {
        f'{count:,} boxes, {kind}, {method}': (partial(_nms_case, kind, method, setup.seed), count)
        for kind in ('clustered', '13,204 classes', 'all identical', 'one huge box')
        for method in _METHODS
    }
    for flat, name in ((False, 'every logit over the threshold'), (True, 'every logit equal')):
        cases[f'FCOS, 13,204 classes, {name}'] = partial(_head_case, flat, setup.seed, size), 13_204
    for case, (make, full) in cases.items():
        runs = dict(tenth=make(full // 10), full=make(full))
        ms = race(runs, setup)
        row(case, *ms.values(), times(ms['full'] / ms['tenth']), _peak_megabytes(runs['full']))


def _checked_twin(job: Callable[[int], rows.Job], setup: Setup, count: int) -> Callable[[], Any]:
    return job(count).runs('ten times the usual size', setup._replace(device='cpu'))['twin']


def _masks_case(size: tuple[int, int], seed: int, count: int) -> Callable[[], Any]:
    """Stock would take gigabytes, so the best masks are compared with those drawn alone."""
    cfg = dict(max_per_img=count, score_thr=0, nms_pre=10 * count)
    head, metas = zoo.build_twin(MASK_HEAD, cfg), [zoo.meta(*size)]
    run = partial(zoo.predict, head, head_outputs(head, size, 60, seed), metas, rescale=True)
    best = run(cfg=zoo.ConfigDict(head.test_cfg, max_per_img=3))[0].masks
    wrong = int((run()[0].masks[:3] != best).sum())
    require_equal(f'{count} masks', f'{wrong} pixels' if wrong > 2 else None)
    return run


def tenfold(setup: Setup) -> None:
    """RoIs, proposals, queries and masks at ten times their usual number."""
    seed, size = setup.seed, (96, 128) if setup.quick else FULL_SIZE
    jobs: dict[str, tuple[int, Callable[[int], rows.Job]]] = {
        'RoIs, 80 classes': (1000, lambda n: rows.roi_job('StandardRoIHead', n, seed)),
        'RoIs, 1,203 classes': (1000, lambda n: rows.roi_job('StandardRoIHead, LVIS', n, seed)),
        'proposals of the RPN': (
            1000,
            lambda n: rows.rpn_job(size, seed, nms_pre=n, max_per_img=n),
        ),
        'queries of DETR': (100, lambda n: rows.query_job('DETRHead', n, seed, max_per_img=n)),
        'queries of Deformable DETR': (
            300,
            lambda n: rows.query_job('DeformableDETRHead', n, seed),
        ),
    }
    columns = ('Usual, ms', 'Tenfold, ms', 'Growth', 'Usual, MB', 'Tenfold, MB')
    table("Ten times as many; the memory is that outside torch's tensors", 'Input', *columns)

    def report(case: str, usual: int, make: Callable[[int], Callable[[], Any]]) -> None:
        usual = usual // 20 if setup.quick else usual
        runs = dict(usual=make(usual), tenfold=make(10 * usual))
        ms = race(runs, setup)
        growth = times(ms['tenfold'] / ms['usual'])
        row(f'{usual:,} {case}', *ms.values(), growth, *map(_peak_megabytes, runs.values()))

    for case, (usual, job) in jobs.items():
        report(case, usual, partial(_checked_twin, job, setup))
    if MASK_HEAD in zoo.HEADS:
        report('masks', 100, partial(_masks_case, size if setup.quick else (640, 640), seed))


def ensemble(setup: Setup) -> None:
    """The ensemble command on five files of 500,000 detections."""
    images, models = 20 if setup.quick else 5_000, 5
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f'{model}.json') for model in range(models)]
        scenes = [clustered_boxes(100 * models, setup.seed + image, 80) for image in range(images)]
        for model, path in enumerate(paths):
            entries = [
                dict(image_id=image, category_id=c, bbox=[x1, y1, x2 - x1, y2 - y1], score=score)
                for image, scene in enumerate(scenes)
                for (x1, y1, x2, y2), score, c in zip(*(f[model::models].tolist() for f in scene))
            ]
            path.write_text(json.dumps(entries))
        out = Path(folder, 'fused.json')
        # The child reads its own peak, since getrusage would count this process's memory too.
        script = (
            'import sys; from mmdet_postproc.cli import main; assert not main(sys.argv[1:]); '
            "print(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0])"
        )
        start = time.perf_counter()
        command = [sys.executable, '-c', script, 'ensemble', *map(str, paths), '--out', str(out)]
        command += ['--conf-type', 'avg']  # as the peer
        kilobytes = int(subprocess.check_output(command, stderr=subprocess.DEVNULL).split()[-1])
        seconds = time.perf_counter() - start
        fused = json.loads(out.read_bytes())

    start = time.perf_counter()
    for image, (boxes, scores, labels) in enumerate(scenes[:20]):
        lists = [[f[m::models] for m in range(models)] for f in (boxes / 2048, scores, labels)]
        scenes[image] = weighted_boxes_fusion(*lists)
    peer = (time.perf_counter() - start) / 20 * images
    for image, (boxes, scores, labels) in enumerate(scenes[:20]):
        own = [entry for entry in fused if entry['image_id'] == image]
        ours = zoo.Result(
            *(np.array([e[k] for e in own]) for k in ('bbox', 'score', 'category_id'))
        )
        ours.boxes[:, 2:] += ours.boxes[:, :2]
        require_equal('ensemble', zoo.mismatch(ours, zoo.Result(boxes * 2048, scores, labels)))
    peer_column = 'ensemble-boxes, fusing alone, s (from 20 images)'
    table('mmdet-postproc ensemble', 'Input', 'Whole command, s', 'Peak GB', peer_column)
    row(f'{models} files of {100 * images:,}', seconds, kilobytes / 2**20, peer)


def startup(setup: Setup) -> None:
    """The first prediction of a new process."""
    table('First prediction of a process', 'Kernels', 'Seconds')
    with tempfile.TemporaryDirectory() as cache:
        env = dict(os.environ, PYTHONPATH=str(Path(__file__).parent.parent))
        env.update({} if setup.quick else dict(NUMBA_CACHE_DIR=cache))
        for case in ('not yet compiled', 'cached')[setup.quick :]:
            output = subprocess.check_output([sys.executable, '-c', _FIRST_PREDICTION], env=env)
            row(case, float(output.split()[-1]))
