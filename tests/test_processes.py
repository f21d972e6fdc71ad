"""Threads, workers, long runs, and the kernels' cache."""

import gc
import multiprocessing
import os
import shutil
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from bench import zoo
from toy import assert_identical, fcos, results, scene

import mmdet_postproc
from mmdet_postproc.core.select import host

KERNEL = """
import sys
sys.modules['mmdet'] = None
from mmdet_postproc import ops
from mmdet_postproc.core.kernels.limit import best_within_limits as kernel
assert ops.batched_nms([[0, 0, 1, 1]] * 2, [0.1, 0.2], [0, 0], None)[1].tolist() == [1, 0]
print(ops.__file__, len(kernel.stats.cache_hits))
"""


def predict_seed(seed):
    head = fcos(nms=dict(type='soft_nms'))
    return results(head, scene(head, seed))


def test_threads_that_share_a_head_get_correct_results():
    head = zoo.build_twin('FCOSHead')
    jobs = [(scene(head, i), dict(head.test_cfg, max_per_img=3 + i)) for i in range(6)]
    expected = [results(head, outputs, cfg=cfg) for outputs, cfg in jobs]
    with ThreadPoolExecutor(6) as pool:
        outputs_by_job = pool.map(lambda job: results(head, job[0], cfg=job[1]), jobs * 50)
        for actual, reference in zip(outputs_by_job, expected * 50):
            assert_identical(actual, reference)


@pytest.mark.filterwarnings('ignore')
@pytest.mark.parametrize('method', ['fork', 'spawn'])
def test_workers_give_the_single_process_result(method):
    expected = [predict_seed(seed) for seed in range(2)]
    # One thread, as in torch's own data workers: its thread pool does not survive a fork.
    with multiprocessing.get_context(method).Pool(1, torch.set_num_threads, [1]) as pool:
        for actual, reference in zip(pool.map_async(predict_seed, range(2)).get(300), expected):
            assert_identical(actual, reference)


def test_ten_thousand_changing_sizes_leave_memory_flat():
    head, noise = fcos(score_thr=0.9), torch.randn(8 * 50 * 50)

    def run(sizes):
        for i in sizes:
            height, width = 1 + i % 50, 1 + i // 50 % 50
            maps = [[noise[: c * height * width].view(1, c, height, width)] for c in (3, 4, 1)]
            cfg = dict(head.test_cfg, max_per_img=1 + i)
            zoo.predict(head, maps, [zoo.meta(400, 400)], cfg=cfg)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    run(range(10))
    tracemalloc.start()
    try:
        early, late = run(range(1000)), run(range(1000, 10_000))
    finally:
        tracemalloc.stop()
    assert late - early < 2**20


@pytest.mark.parametrize('name', ['FCOSHead', 'YOLOV3Head', 'YOLOXHead'])
def test_a_large_input_needs_under_a_tenth_of_its_size(name):
    from bench.scenes import head_outputs

    head = zoo.build_twin(name, dict(score_thr=0.001, nms_pre=1000))
    outputs = head_outputs(head, (2048, 2048), 20, 0)
    zoo.predict(head, outputs, [zoo.meta(2048, 2048)])
    tracemalloc.start()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        before = tracemalloc.get_traced_memory()[0]
        zoo.predict(head, outputs, [zoo.meta(2048, 2048)])
        in_arrays = tracemalloc.get_traced_memory()[1] - before
        tracemalloc.stop()
    in_tensors = sum(max(event.self_cpu_memory_usage, 0) for event in profile.function_events)
    assert 0 < in_arrays + in_tensors < sum(4 * level.numel() for level in outputs[0]) / 10


def test_too_many_candidates_are_refused(monkeypatch):
    monkeypatch.setattr(host, 'MAX_CANDIDATES', 500)
    head = fcos(nms_pre=-1)
    with pytest.raises(ValueError, match='raise score_thr or set nms_pre'):
        zoo.predict(head, [[torch.ones(1, c, 20, 20)] for c in (3, 4, 1)], [zoo.meta(9, 9)])


def test_each_kernel_is_compiled_for_one_signature():
    predict_seed(0)
    modules = [
        m for name, m in sys.modules.items() if name.startswith('mmdet_postproc.core.kernels.')
    ]
    compiled = [f for m in modules for f in vars(m).values() if hasattr(f, 'signatures')]
    # Helpers have no entry of their own in the cache, so they may have several signatures.
    counts = {len(f.signatures) for f in compiled if not f.targetoptions.get('no_cpython_wrapper')}
    assert max(counts) == 1


@pytest.mark.one_stack
@pytest.mark.parametrize('has_home', [True, False])
def test_a_read_only_install_and_processes_that_start_at_once(tmp_path, has_home):
    package = tmp_path / 'mmdet_postproc'
    source = Path(mmdet_postproc.__file__).parent
    shutil.copytree(source, package, ignore=shutil.ignore_patterns('__pycache__'))
    # A file where a folder should be stops even root from writing there.
    (package / 'core' / 'kernels' / '__pycache__').touch()
    home = tmp_path / 'home'
    home.mkdir() if has_home else home.touch()
    env = {k: v for k, v in os.environ.items() if not k.startswith('NUMBA_')}
    env.update(HOME=str(home), XDG_CACHE_HOME=str(home / 'cache'))

    def start():
        command = [sys.executable, '-c', KERNEL]
        return subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True)

    for process in [start(), start(), start()]:
        assert process.communicate()[0].startswith(str(package))
    assert start().communicate()[0].split()[1] == str(int(has_home))
