"""docs/walkthrough.md, followed as it is written."""

import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
from toy import only_mmdet3

from mmdet_postproc.cli import main

DOCS = Path(__file__).parents[1] / 'docs'


@only_mmdet3
@pytest.mark.one_stack
@pytest.mark.filterwarnings('ignore')
def test_it_goes_from_the_demo_to_a_graph_that_finds_the_same_objects(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    script = re.search(r'```python\n(.*?)```', (DOCS / 'export.md').read_text('utf-8'), re.S)
    Path('detect.py').write_text(script[1])
    page, names = (DOCS / 'walkthrough.md').read_text('utf-8'), {}
    for fails, kind, block in re.findall(r'(exits with 1 -->\n)?```(\w+)\n(.*?)```', page, re.S):
        if kind == 'python':
            exec(block, names)
            continue
        for program, *arguments in map(shlex.split, block.splitlines()):
            capfd.readouterr()
            if program == 'python':
                monkeypatch.setattr(sys, 'argv', arguments)
                runpy.run_path(arguments[0])
            else:
                assert main(arguments) == bool(fails), capfd.readouterr().err

    printed = [json.loads(line)['score'] for line in capfd.readouterr().out.splitlines()]
    predicted = [score for score in names['found']['scores'] if score > 0.3]
    assert len(printed) > 20
    np.testing.assert_allclose(printed, predicted, atol=1e-3)
    assert Path('work_dirs/tuned/report.html').exists()
    assert sorted(path.name for path in tmp_path.iterdir()) == ['detect.py', 'work_dirs']
