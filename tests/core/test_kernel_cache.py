"""A cache that is damaged or cannot be written, and numba switched off."""

import errno
import os

import numba
import pytest

from mmdet_postproc import OptionError
from mmdet_postproc.core.kernels.jit import kernel


@pytest.fixture(autouse=True)
def in_a_new_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, 'CACHE_DIR', str(tmp_path))


def as_in_a_new_process():
    @kernel
    def double(number):
        return 2 * number

    return double


def cache_hits():
    double = as_in_a_new_process()
    assert double(21) == 42
    return len(double.stats.cache_hits)


@pytest.mark.parametrize('suffix', ['nbi', 'nbc'])
@pytest.mark.parametrize(
    'damage',
    [lambda data: b'', lambda data: data[: len(data) // 2], lambda data: bytes(len(data))],
    ids=['empty', 'cut', 'zeros'],
)
def test_a_damaged_file_is_replaced(tmp_path, suffix, damage):
    assert [cache_hits(), cache_hits()] == [0, 1]
    (path,) = tmp_path.rglob(f'*.{suffix}')
    path.write_bytes(damage(path.read_bytes()))
    assert [cache_hits(), cache_hits()] == [0, 1]


@pytest.mark.parametrize('is_damaged', [False, True])
def test_a_full_disk_only_costs_time(tmp_path, monkeypatch, caplog, is_damaged):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if is_damaged:
        cache_hits()
        next(tmp_path.rglob('*.nbi')).write_bytes(b'')
    monkeypatch.setattr(os, 'replace', full)
    assert [cache_hits(), cache_hits()] == [0, 0]
    assert caplog.text.count(str(tmp_path)) == 1


def test_a_call_with_the_jit_disabled_raises(monkeypatch):
    monkeypatch.setattr(numba.config, 'DISABLE_JIT', True)
    double = as_in_a_new_process()
    with pytest.raises(OptionError, match='NUMBA_DISABLE_JIT'):
        double(21)
