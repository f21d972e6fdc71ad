"""Build a ready-made mmdet environment and run a command in it.

    python tools/env.py mmdet-postproc demo
    python tools/env.py --stack mmdet2 pytest

Needs only Python. mmcv's compiled operators are not on PyPI, so the environments come from
conda-forge through py-rattler. They are built once, under ``.envs/`` in the checkout or under
``$MMDET_POSTPROC_ENVS``, with this checkout installed in editable mode.
"""

from __future__ import annotations

import argparse
import asyncio
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
ENVS = Path(os.environ.get('MMDET_POSTPROC_ENVS', ROOT / '.envs')).resolve()
INSTALLER = 'py-rattler>=0.9,<0.31'


class Stack(NamedTuple):
    conda: tuple[str, ...]
    pip: tuple[str, ...]


STACKS = {
    # `mmdet::` bases in configs need pkg_resources, which setuptools 81 dropped.
    'mmdet3': Stack(
        conda=('python 3.10.*', 'mmcv 2.1.0.* cpu*', 'pytorch 2.1.2.* cpu*', 'mmdet 3.3.0.*',
               'numpy <2', 'setuptools <81'),
        pip=('numpy<2',),
    ),
    'mmdet2': Stack(
        conda=('python 3.8.*', 'mmcv-full 1.5.3.* cpu*', 'pytorch 1.11.* cpu*', 'torchvision',
               'setuptools <70', 'yapf <0.40.2'),
        pip=('mmdet==2.28.2',),
    ),
    'onedl': Stack(
        conda=('python 3.11.*', 'mmcv 2.2.0.* cpu*', 'pytorch 2.10.* cpu*', 'torchvision',
               'setuptools <81'),
        pip=('onedl-mmdetection==3.5.1', 'opencv-python-headless'),
    ),
}  # fmt: skip


def install_conda_packages(specs: tuple[str, ...], prefix: Path) -> None:
    installer = ENVS / f'installer-{sys.implementation.cache_tag}'
    if not (installer / 'rattler').exists():
        pip_install(sys.executable, '--target', str(installer), INSTALLER)
    sys.path.insert(0, str(installer))
    import rattler

    async def solve_and_install() -> None:
        records = await rattler.solve(
            ['conda-forge'], [*specs, 'pip'], virtual_packages=rattler.VirtualPackage.detect()
        )
        await rattler.install(records, prefix, show_progress=sys.stderr.isatty())

    asyncio.run(solve_and_install())


def pip_install(python: str, *arguments: str) -> None:
    subprocess.run([python, '-m', 'pip', 'install', '--quiet', *arguments], check=True)


def ensure(name: str) -> Path:
    """Return the folder of a stack's environment, building whatever is missing or outdated."""
    stack, prefix = STACKS[name], ENVS / name
    conda_stamp, pip_stamp = prefix / '.conda-done', prefix / '.pip-done'
    if not is_current(conda_stamp, stack.conda):
        print(f'Building the {name} environment in {prefix} (a few minutes, once)', flush=True)
        shutil.rmtree(prefix, ignore_errors=True)
        install_conda_packages(stack.conda, prefix)
        conda_stamp.write_text(digest(stack.conda))
    recipe = (stack.pip, str(ROOT), (ROOT / 'setup.cfg').read_bytes())
    if not is_current(pip_stamp, recipe):
        pip_install(str(prefix / 'bin' / 'python'), *stack.pip, '--editable', f'{ROOT}[tune,dev]')
        pip_stamp.write_text(digest(recipe))
    return prefix


def digest(recipe: object) -> str:
    return hashlib.sha256(repr(recipe).encode()).hexdigest()


def is_current(stamp: Path, recipe: object) -> bool:
    return stamp.exists() and stamp.read_text() == digest(recipe)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument('--stack', choices=[*STACKS, 'all'], default='mmdet3')
    parser.add_argument('command', nargs=argparse.REMAINDER, help='left out: only build')
    args = parser.parse_args()
    status = 0
    for name in STACKS if args.stack == 'all' else [args.stack]:
        programs = ensure(name) / 'bin'
        if args.command:
            path = f'{programs}{os.pathsep}{os.environ.get("PATH", "")}'
            status = subprocess.call(args.command, env={**os.environ, 'PATH': path}) or status
        else:
            print(f'{name} is ready: export PATH="{programs}:$PATH"')
    return status


if __name__ == '__main__':
    sys.exit(main())
