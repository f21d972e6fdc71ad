"""Importing the plugin in any order and beside a broken mmdet, and the structure of its modules."""

import ast
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import mmdet
import pytest

PACKAGE = Path(__file__).parents[1] / 'mmdet_postproc'
OPS_WORK = """
import mmdet_postproc
assert mmdet_postproc.ops.batched_nms([[0, 0, 1, 1]], [0.5], [0], None)[1].tolist() == [0]
try:
    mmdet_postproc.PostProcFCOSHead
except ImportError as error:
    print(error)
from mmdet_postproc.cli import main
assert main(['check', 'config.py']) == 1
"""
OWN_HEAD = """
from mmdet_postproc import PostProcMixin
from .fcos_head import FCOSHead

class Base(FCOSHead):
    def postproc_decode(self, picks):
        return picks.preds * 0 + picks.preds.new_tensor([1, 2, 3, 4])

class InTreeHead(Base, PostProcMixin):
    pass
"""
PREDICTS = """
from mmdet.models.dense_heads import InTreeHead
from bench import zoo
from toy import A, detect, fcos
assert detect([(A, 0, 0.9, 1)], fcos(InTreeHead)).boxes.tolist() == [[1, 2, 3, 4]]
assert detect([(A, 0, 0.9, 1)], fcos()).boxes.tolist() == [list(A)]
for edited in ('GFLHead', 'LDHead', 'RetinaHead'):
    try:
        zoo.build_twin(edited)
    except TypeError as error:
        print(error)
"""


def python(code, *first_in_path):
    root = Path(__file__).parents[1]
    path = [*first_in_path, root / 'tests', root / 'tools', os.environ.get('PYTHONPATH', root)]
    env = dict(os.environ, PYTHONPATH=os.pathsep.join(map(str, path)))
    done = subprocess.run([sys.executable, '-c', code], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope='module')
def checkout(tmp_path_factory):
    """A copy of mmdet with a head of the user's in it, and two stock heads edited in place."""
    folder = tmp_path_factory.mktemp('checkout')
    shutil.copytree(Path(mmdet.__file__).parent, folder / 'mmdet')
    heads = folder / 'mmdet' / 'models' / 'dense_heads'
    (heads / 'in_tree.py').write_text(OWN_HEAD)
    listing = heads / '__init__.py'
    listing.write_text('from .in_tree import InTreeHead\n' + listing.read_text())
    for name in ('gfl_head.py', 'retina_head.py'):
        with open(heads / name, 'a') as file:
            file.write('\n    def _bbox_post_process(self):\n        pass\n')
    return folder


@pytest.mark.parametrize(
    'first',
    [
        'import mmdet.models',
        'from mmdet_postproc import PostProcFCOSHead',
        pytest.param('import mmdet_postproc', marks=pytest.mark.one_stack),
    ],
)
def test_heads_inside_mmdets_tree(first, checkout):
    refusals = python(f'{first}\n{PREDICTS}', checkout)
    assert refusals.count('defines a _bbox_post_process') == 3


@pytest.mark.one_stack
@pytest.mark.parametrize(
    'source, cause',
    [
        ("raise AssertionError('MMCV==9 is used but incompatible')", 'MMCV==9 is used'),
        ("__version__ = '2.11.0'", 'needs mmdet 2.28, or 3.3 or later, and this is mmdet 2.11.0'),
        ("__version__ = '3.0.0rc6'", 'needs mmdet 2.28, or 3.3 or later'),
    ],
)
def test_beside_an_mmdet_that_cannot_serve_ops_work_and_a_twin_says_why(source, cause, tmp_path):
    (tmp_path / 'mmdet').mkdir()
    (tmp_path / 'mmdet' / '__init__.py').write_text(source)
    (tmp_path / 'mmdet' / 'models.py').touch()
    assert cause in python(OPS_WORK, tmp_path)


@pytest.mark.one_stack
def test_the_command_line_starts_without_mmdet():
    code = 'import sys, mmdet_postproc.cli.tune, mmdet_postproc.cli.check; print(*sys.modules)'
    assert not {'mmdet', 'mmcv', 'torch'} & set(python(code).split())


def parsed_modules():
    """The syntax tree of each module in the package, by its path."""
    return {path: ast.parse(path.read_bytes()) for path in sorted(PACKAGE.rglob('*.py'))}


def module_path(stem):
    """The file of the module or package at ``stem``, or None."""
    return next((p for p in (stem / '__init__.py', stem.with_suffix('.py')) if p.exists()), None)


def imported_paths(node, path):
    """The package's modules that ``node`` imports, inside functions too."""
    if isinstance(node, ast.If) and getattr(node.test, 'id', None) == 'TYPE_CHECKING':
        children = node.orelse
    else:
        children = ast.iter_child_nodes(node)
    for child in children:
        yield from imported_paths(child, path)
    if isinstance(node, ast.Import):
        for alias in node.names:
            yield module_path(PACKAGE.parent.joinpath(*alias.name.split('.')))
    elif isinstance(node, ast.ImportFrom):
        base = path.parents[node.level - 1] if node.level else PACKAGE.parent
        source = base.joinpath(*(node.module or '').split('.'))
        for alias in node.names:
            yield module_path(source / alias.name) or module_path(source)


@pytest.mark.one_stack
def test_the_package_has_no_import_cycle():
    modules = parsed_modules()
    imports = {
        path: sorted(set(imported_paths(tree, path)) & modules.keys())
        for path, tree in modules.items()
    }
    assert PACKAGE / 'ops.py' in imports[PACKAGE / '__init__.py']
    visited, cycles = set(), []

    def visit(path, chain):
        if path in chain:
            cycle = [*chain[chain.index(path) :], path]
            cycles.append(' -> '.join(str(step.relative_to(PACKAGE)) for step in cycle))
        elif path not in visited:
            visited.add(path)
            for imported in imports[path]:
                visit(imported, [*chain, path])

    for path in modules:
        visit(path, [])
    assert not cycles, '\n'.join(cycles)


@pytest.mark.one_stack
def test_no_class_name_is_defined_twice():
    files = defaultdict(list)
    for path, tree in parsed_modules().items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                files[node.name].append(str(path.relative_to(PACKAGE)))
    duplicates = {name: paths for name, paths in files.items() if len(paths) > 1}
    assert not duplicates, str(duplicates)
