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
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
ENVS = Path(os.environ.get('MMDET_POSTPROC_ENVS', ROOT / '.envs')).resolve()
INSTALLER = 'py-rattler>=0.9,<0.31'


class Stack(NamedTuple):
    conda: tuple[str, ...]
    pip: tuple[str, ...]
    #: Installed without their dependencies, which would replace packages of the environment's.
    pip_alone: tuple[str, ...] = ()


# What mmdeploy needs, beside mmengine or mmcv. It has no release for OneDL's fork.
FOR_MMDEPLOY = (
    *('onnx==1.14.*', 'onnxruntime==1.16.*', 'protobuf<=3.20.2'),
    *('aenum', 'grpcio', 'multiprocess', 'prettytable'),
)
LVIS = 'lvis==0.5.3'  # for mmdet's LVIS data sets, and as the reference for federated labels

STACKS = {
    # `mmdet::` bases in configs need pkg_resources, which setuptools 81 dropped.
    'mmdet3': Stack(
        conda=('python 3.10.*', 'mmcv 2.1.0.* cpu*', 'pytorch 2.1.2.* cpu*', 'mmdet 3.3.0.*',
               'numpy <2', 'setuptools <81'),
        pip=('numpy<2', 'lap', *FOR_MMDEPLOY),
        pip_alone=('mmdeploy==1.3.1', 'openvino==2024.6.0', LVIS),
    ),
    'mmdet2': Stack(
        conda=('python 3.8.*', 'mmcv-full 1.5.3.* cpu*', 'pytorch 1.11.* cpu*', 'torchvision',
               'setuptools <70', 'yapf <0.40.2'),
        pip=('mmdet==2.28.2', *FOR_MMDEPLOY),
        pip_alone=('mmdeploy==0.14.0', LVIS),
    ),
    'onedl': Stack(
        conda=('python 3.11.*', 'mmcv 2.2.0.* cpu*', 'pytorch 2.10.* cpu*', 'torchvision',
               'setuptools <81'),
        pip=('onedl-mmdetection==3.5.1', 'opencv-python-headless', 'lap', 'onnx', 'onnxruntime'),
        pip_alone=(LVIS,),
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
    recipe = (stack.pip, stack.pip_alone, str(ROOT), (ROOT / 'setup.cfg').read_bytes())
    if not is_current(pip_stamp, recipe):
        python = str(prefix / 'bin' / 'python')
        pip_install(python, *stack.pip, '--editable', f'{ROOT}[tune,export,dev]')
        if stack.pip_alone:
            pip_install(python, '--no-deps', *stack.pip_alone)
        pip_stamp.write_text(digest(recipe))
    return prefix


def digest(recipe: object) -> str:
    return hashlib.sha256(repr(recipe).encode()).hexdigest()


def is_current(stamp: Path, recipe: object) -> bool:
    return stamp.exists() and stamp.read_text() == digest(recipe)


def environment(name: str) -> dict[str, str]:
    path = f'{ensure(name) / "bin"}{os.pathsep}{os.environ.get("PATH", "")}'
    return {**os.environ, 'PATH': path}


def run_side_by_side(names: list[str], command: list[str]) -> int:
    """One stack to a core, each as soon as it is built. Its output appears when it has finished."""

    def run(name: str, env: dict[str, str]) -> int:
        env.update(OMP_NUM_THREADS='1')
        if name != names[0]:
            env.update(MMDET_POSTPROC_LATER_STACK='1')  # `one_stack` tests have had their run
        if name == names[-1]:
            env.update(NUMBA_BOUNDSCHECK='1')  # so that a kernel's stray index is an error
        done = subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        print(f'\n== {name}\n{done.stdout.decode(errors="replace")}', flush=True)
        return done.returncode

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        runs = [pool.submit(run, name, environment(name)) for name in names]
    return int(any(each.result() for each in runs))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument('--stack', choices=[*STACKS, 'all'], default='mmdet3')
    parser.add_argument('command', nargs=argparse.REMAINDER, help='left out: only build')
    args = parser.parse_args()
    names = list(STACKS) if args.stack == 'all' else [args.stack]
    if not args.command:
        for name in names:
            print(f'{name} is ready: export PATH="{ensure(name) / "bin"}:$PATH"')
        return 0
    if len(names) == 1:
        return subprocess.call(args.command, env=environment(args.stack))
    return run_side_by_side(names, args.command)


if __name__ == '__main__':
    sys.exit(main())
