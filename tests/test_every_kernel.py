"""The run with numba's bounds checks covers every kernel. ``conftest`` puts this test last."""

import importlib
import re
from pathlib import Path

import numba
import pytest

import mmdet_postproc

ROOT = Path(mmdet_postproc.__file__).parent


@pytest.mark.skipif(not numba.config.BOUNDSCHECK, reason='needs NUMBA_BOUNDSCHECK=1')
def test_every_kernel_has_run_with_one_signature(request):
    if request.config.args != request.config.getini('testpaths') or request.config.option.keyword:
        pytest.skip('needs the whole suite')
    signatures = {}
    for path in ROOT.rglob('*.py'):
        for name in re.findall(r'^@kernel\ndef (\w+)', path.read_text('utf-8'), re.M):
            module = '.'.join(path.relative_to(ROOT.parent).with_suffix('').parts)
            signatures[name] = len(getattr(importlib.import_module(module), name).signatures)
    assert len(signatures) > 15
    assert {name: count for name, count in signatures.items() if count != 1} == {}
