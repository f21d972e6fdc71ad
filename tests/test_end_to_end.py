"""Trained detectors on real images, through mmdet's own tools and APIs."""

import copy
import json
import pickle
import socket

import numpy as np
import pytest
import torch
from bench import real, zoo
from mmdet.apis import inference_detector, init_detector
from toy import assert_same, only_mmdet3

from mmdet_postproc import runtime

HEADS = dict(fcos_r18_bccd='FCOS', atss_r18_bccd='ATSS', yolox_nano_coco='YOLOX')
FASTER = 'faster_rcnn_r18_bccd'
GAUSSIAN = "nms=dict(_delete_=True, type='soft_nms', method='gaussian', sigma=0.5)"
FIELDS = "postproc=dict(extra_fields=['class_scores', 'prior_inds', 'levels'])"
KEYS = ('bboxes', 'scores', 'labels')
FCOS = 'fcos_r18_bccd'


@pytest.fixture
def files(assets, tmp_path, monkeypatch):
    """The config and the checkpoint of a model: stock, or the twin with these test_cfg keys."""
    monkeypatch.chdir(assets)

    def make(name, test_cfg=None, more=''):
        config = assets / 'configs' / runtime.NAME / f'{name}.py'
        if test_cfg is not None:
            base, config = config, tmp_path / 'plugin.py'
            if name == FASTER:
                test_cfg = f'rcnn=dict({test_cfg})'
                heads = "rpn_head=dict(type='PostProcRPNHead'), "
                heads += "roi_head=dict(type='PostProcStandardRoIHead')"
            else:
                heads = f"bbox_head=dict(type='PostProc{HEADS[name]}Head')"
            config.write_text(
                f'_base_ = {str(base)!r}\n'
                "custom_imports = dict(imports=['mmdet_postproc'], allow_failed_imports=False)\n"
                f'model = dict({heads}, test_cfg=dict({test_cfg}))\n{more}\n'
            )
        return str(config), str(assets / 'weights' / f'{name}.pth')

    return make


@pytest.fixture
def image(assets):
    return str(min((assets / 'bccd' / 'images').glob('*.jpg')))


def detections(model, image):
    result = inference_detector(model, image)
    if not zoo.MMDET2:
        return zoo.unpack(result.pred_instances)
    rows = np.concatenate(result)
    return zoo.Result(
        rows[:, :4], rows[:, 4], np.repeat(range(len(result)), list(map(len, result)))
    )


@pytest.mark.parametrize('name', HEADS)
def test_the_twin_gives_the_stock_map_and_soft_nms_gains(name, files, mmdet_test):
    stock = mmdet_test(*files(name))
    assert mmdet_test(*files(name, '')) == stock > 0.25
    if name.endswith('bccd'):
        gain = mmdet_test(*files(name, GAUSSIAN)) - stock
        assert gain == pytest.approx(0.0103 if name == FCOS else 0.0053, abs=0.002)


def test_faster_rcnns_twins_give_the_stock_map(files, mmdet_test):
    assert mmdet_test(*files(FASTER, '')) == mmdet_test(*files(FASTER)) > 0.5


def test_cfg_options(files, mmdet_test):
    options = ['--cfg-options', 'model.test_cfg.postproc.max_per_class.0=5']
    assert 0.3 < mmdet_test(*files(FCOS, ''), *options) < 0.5


@only_mmdet3  # mmdet 2's distributed test needs CUDA
def test_two_ranks_give_the_single_process_result(files, mmdet_test, tmp_path, monkeypatch):
    # mmengine picks a CUDA device for each rank, unless the group exists already. The pause
    # lets gloo's threads take the GIL to free their last tensors: in a Python that is shutting down
    # that aborts the process, and destroying the group first can deadlock.
    (tmp_path / 'cpu_ranks.py').write_text(
        'import atexit, time, torch.distributed as d\n'
        "d.is_initialized() or d.init_process_group('gloo')\n"
        'atexit.register(time.sleep, 0.5)'
    )
    monkeypatch.setenv('PYTHONPATH', str(tmp_path))
    monkeypatch.setenv('OMP_NUM_THREADS', '1')
    on_cpus = (
        "custom_imports = dict(imports=['mmdet_postproc', 'cpu_ranks'])\n"
        "model_wrapper_cfg = dict(type='MMDistributedDataParallel', device_ids=None)"
    )
    with socket.socket() as free:
        free.bind(('127.0.0.1', 0))
        address = ['--master_addr=127.0.0.1', f'--master_port={free.getsockname()[1]}']
    torchrun = ['-m', 'torch.distributed.run', '--nproc_per_node=2', *address]
    one, two = tmp_path / 'one.pkl', tmp_path / 'two.pkl'
    assert mmdet_test(*files(FCOS, GAUSSIAN), '--out', one) == mmdet_test(
        *files(FCOS, GAUSSIAN, on_cpus), '--out', two, '--launcher', 'pytorch', launcher=torchrun
    )
    alone, shared = (pickle.loads(path.read_bytes()) for path in (one, two))
    assert len(alone) == len(shared) == 72
    for a, b in zip(alone, shared):
        assert all(map(torch.equal, *([r['pred_instances'][k] for k in KEYS] for r in (a, b))))


@only_mmdet3
def test_tta_and_extra_fields_through_test_py_without_a_config_edit(files, mmdet_test, tmp_path):
    options = [
        'model.bbox_head.type=mmdet_postproc.PostProcFCOSHead',
        'model.test_cfg.postproc.max_per_class=7',
        'model.test_cfg.postproc.extra_fields=[class_scores,levels]',
        'tta_model.type=mmdet_postproc.PostProcTTAModel',
        'tta_model.tta_cfg.nms.type=wbf',
    ]
    out = tmp_path / 'out.pkl'
    assert mmdet_test(*files(FCOS), '--tta', '--out', out, '--cfg-options', *options) > 0.4
    for result in pickle.loads(out.read_bytes()):
        found = result['pred_instances']
        assert found['labels'].bincount().max() <= 7
        assert found['class_scores'].shape == (len(found['levels']), 3)


def test_init_detector_dump_pickle_and_deepcopy(files, image, tmp_path):
    stock = detections(init_detector(*files(FCOS), device='cpu'), image)
    assert_same([detections(init_detector(*files(FCOS, ''), device='cpu'), image)], [stock])

    config, checkpoint = files(FCOS, "postproc=dict(max_per_class={0: 4, 'default': 1})")
    zoo.Config.fromfile(config).dump(str(tmp_path / 'dumped.py'))
    model = init_detector(str(tmp_path / 'dumped.py'), checkpoint, device='cpu')
    for clone in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        counts = np.bincount(detections(clone, image).labels)
        assert counts[0] == 4
        assert counts[1:].max() == 1


@only_mmdet3
def test_det_inferencer_keeps_the_extra_fields(files, image, tmp_path):
    from mmdet.apis import DetInferencer

    inferencer = DetInferencer(*files(FCOS, FIELDS), device='cpu', show_progress=False)
    (result,) = inferencer(image, out_dir=str(tmp_path), no_save_pred=False)['predictions']
    assert len(result['scores']) == len(result['prior_inds']) == len(result['class_scores']) > 5
    (saved,) = (tmp_path / 'preds').iterdir()
    assert json.loads(saved.read_text()) == result
    (sample,) = inferencer(image, return_datasamples=True)['predictions']
    assert sample.pred_instances.levels.tolist() == result['levels']


def test_gfl_equals_stock_on_real_outputs(assets):
    stock, twin, images = real.gfl(assets)
    assert len(images) == 6
    torch.manual_seed(0)
    for (cls, preds), metas in images:
        # The logits were stored as float16, so many are equal, and stock orders those by chance.
        # Past the usual cap that shows, unless a little noise tells them apart.
        apart = [level + 1e-3 * torch.rand_like(level) for level in cls]
        for outputs, cap in (((cls, preds), 100), ((apart, preds), 10_000)):
            cfg = zoo.ConfigDict(stock.test_cfg, max_per_img=cap)
            ours, theirs = (zoo.predict(head, outputs, metas, cfg=cfg)[0] for head in (twin, stock))
            assert_same([zoo.unpack(ours)], [zoo.unpack(theirs)], cap)
