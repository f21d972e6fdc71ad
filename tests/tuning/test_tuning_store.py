import json
import pickle
import resource
from pathlib import Path

import numpy as np
import pytest
from bench import tune as bench

from mmdet_postproc import InputError
from mmdet_postproc.core.config.traits import HeadTraits
from mmdet_postproc.tuning import Store, Trials, search
from mmdet_postproc.tuning.collect import shards

pytestmark = pytest.mark.one_stack


@pytest.fixture
def folder(tmp_path):
    return bench.generated_store(tmp_path, 34, 3, 4, seed=0).folder


def content(store):
    arrays = [
        array
        for shard in store
        for array in (
            *shard.truth,
            *shard[3:],
            *(a for c in shard.candidates for a in (c.boxes, c.scores, c.labels, c.factors)),
        )
    ]
    return store.manifest, [array.tobytes() for array in arrays]


def test_gives_back_what_was_written(folder):
    rng = np.random.default_rng(0)
    stored = [found for shard in Store(folder) for found in shard.candidates]
    assert len(stored) == 34
    for index, found in enumerate(stored):
        written = bench.generated_image(rng, 3, 4, index).candidates
        np.testing.assert_equal(found.columns, written.columns)
        assert found.geometry == written.geometry


def test_a_store_of_format_version_1_opens_whole():
    """Release 0.1.0 wrote it from generated images, and gave this score."""
    trials = Trials(Store(Path(__file__).parent / 'store_v1'), HeadTraits(), bench.START)
    assert (trials.images, len(trials.object_labels)) == (5, 35)
    assert search(trials).before.mean_ap == pytest.approx(0.2449501)


def test_shards_that_do_not_fit_in_memory_are_read_again(folder, monkeypatch):
    expected = content(Store(folder))
    monkeypatch.setattr(shards, '_CACHE_BYTES', 0)
    store = Store(folder)
    assert content(store) == expected
    (folder / '000001.npz').unlink()
    with pytest.raises(InputError, match='finish collecting'):
        content(store)


@pytest.mark.parametrize('name', ['000001.npz', 'manifest.json'])
def test_fuzzed_bytes_give_an_error_or_the_right_content(folder, name):
    rng, path = np.random.default_rng(0), folder / name
    expected, whole, refused = content(Store(folder)), path.read_bytes(), 0
    for _ in range(600):
        start = rng.integers(len(whole))
        junk, flipped = rng.bytes(rng.integers(1, 9)), bytes([whole[start] ^ 1 << rng.integers(8)])
        tails = (flipped + whole[start + 1 :], junk + whole[start:], whole[start + 3 :], b'')
        path.write_bytes(whole[:start] + tails[rng.integers(4)])
        try:
            assert content(Store(folder)) == expected
        except InputError as error:
            assert str(folder) in str(error)
            refused += 1
    assert refused > 400


def test_each_array_is_checked(folder):
    """Sound archives with unsound content, which would send a kernel out of bounds."""
    path = folder / '000001.npz'
    with np.load(path, allow_pickle=False) as archive:
        arrays = dict(archive)
    needed = arrays.keys() - {'image_sizes'}
    cases = [{key: array for key, array in arrays.items() if key != name} for name in needed]
    for name, array in arrays.items():
        cases += [{**arrays, name: bad} for bad in (array[1:], array[None], array.astype(object))]
    for name in ('labels', 'truth_labels', 'truth_kinds', 'reach', 'counts', 'truth_counts'):
        cases += [{**arrays, name: np.full_like(arrays[name], bad)} for bad in (-1, 99, 2**62)]
    cases += [{**arrays, 'image_sizes': arrays['image_sizes'] * bad} for bad in (-1, np.nan)]
    for case in cases:
        np.savez(path, **case)
        with pytest.raises(InputError, match=r'damaged at .*000001\.npz'):
            content(Store(folder))


def test_a_pickle_is_not_run(folder):
    class Trap:
        def __reduce__(self):
            return (folder / 'ran').touch, ()

    path = folder / '000000.npz'
    for write in (
        lambda: path.write_bytes(pickle.dumps(Trap())),
        lambda: np.savez(path, seal=np.array([Trap()])),
    ):
        write()
        with pytest.raises(InputError, match='damaged'):
            content(Store(folder))
    assert not (folder / 'ran').exists()


def test_a_shard_of_another_store_or_place_is_refused(folder):
    other = bench.generated_store(folder / 'other', 64, 3, 4, seed=0).folder
    (folder / '000000.npz').write_bytes((other / '000000.npz').read_bytes())
    (other / '000001.npz').write_bytes((other / '000000.npz').read_bytes())
    for each in (folder, other):
        with pytest.raises(InputError, match='another manifest or another place'):
            content(Store(each))


@pytest.mark.parametrize(
    ('change', 'message'),
    [
        (dict(version=2), 'format version 2'),
        (dict(shard_size=0), 'damaged'),
        (dict(images='34'), 'damaged'),
        (dict(images=10**30), 'damaged'),
        (dict(class_names=[1]), 'damaged'),
        (dict(extra=1), 'damaged'),
    ],
)
def test_an_edited_manifest(folder, change, message):
    path = folder / 'manifest.json'
    path.write_text(json.dumps({**json.loads(path.read_text()), **change}))
    with pytest.raises(InputError, match=message):
        content(Store(folder))


def test_a_write_that_finds_no_room_leaves_the_store_whole(folder):
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with pytest.raises(OSError, match=r'File too large.*000000\.npz'):
            bench.generated_store(folder, 34, 3, 4, seed=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before
