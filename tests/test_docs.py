"""The manual's examples run, and its tables and links are complete."""

import re
from pathlib import Path

import pytest
from bench import zoo

from mmdet_postproc import runtime
from mmdet_postproc.cli import main
from mmdet_postproc.core.options import POSTPROC_KEYS
from mmdet_postproc.core.stages.suppression.config import METHODS
from mmdet_postproc.heads.family import FAMILIES

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / 'README.md', *sorted((ROOT / 'docs').glob('*.md'))]
EXAMPLES = {
    f'{page.stem}-{number}': code
    for page in PAGES
    if page.stem != 'walkthrough'  # it has a test of its own
    for number, code in enumerate(
        re.findall(r'(?<!<!-- not run -->\n)```python\n(.*?)```', page.read_text('utf-8'), re.S)
    )
}


@pytest.mark.parametrize('code', EXAMPLES.values(), ids=EXAMPLES)
def test_example(code, tmp_path, capsys):
    """Code is run. The settings that it makes go over the FCOS config, which must then predict."""
    if zoo.MMDET2:
        if 'mmdet::' in code or 'tta_model' in code:
            pytest.skip('needs mmdet 3')
        code = re.sub('from .*# on mmdet 2: ', '', code)
    names = {'__name__': 'example', '_base_': str(ROOT / 'configs' / runtime.NAME / 'fcos_r50.py')}
    exec(code, names)
    settings = [key for key in ('custom_imports', 'model', 'tta_model') if key in names]
    if not settings:
        assert 'assert ' in code
        return
    config = tmp_path / 'config.py'
    config.write_text(''.join(f'{key} = {names[key]!r}\n' for key in ('_base_', *settings)))
    assert main(['check', str(config)]) == 0, capsys.readouterr().err
    if 'tta_model' in names:
        module = runtime.load_config(config).model
        assert zoo.REGISTRY.build(zoo.ConfigDict(names['tta_model'], module=module)).plan()


@pytest.mark.parametrize(
    'page, words',
    [
        (
            'heads.md',
            [n.rpartition('.')[2] for f in FAMILIES.values() for n in (*f.heads, *f.refused)],
        ),
        ('options.md', [*POSTPROC_KEYS, *METHODS, *(k for keys in METHODS.values() for k in keys)]),
    ],
)
def test_the_reference_is_complete(page, words):
    text = (ROOT / 'docs' / page).read_text('utf-8')
    assert [word for word in words if not re.search(f'`{word}[`=]', text)] == []


@pytest.mark.parametrize('page', PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r'\]\((?!https?:)([^)#]+)', page.read_text('utf-8'))
    assert [target for target in targets if not (page.parent / target).exists()] == []
