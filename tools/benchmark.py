"""Time the plugin against stock mmdet and its peers, and check that the answers agree.

    python tools/benchmark.py                  # the headline table
    python tools/benchmark.py all --seed 7     # everything, on other inputs

Only ratios within one run mean anything, and only on a machine that does nothing else.
"""

from __future__ import annotations

import argparse
import platform
import sys
import warnings

import mmdet
import numba
import torch
from bench import devices, export, functions, heads, masks, options, real, rows, scale, tune
from bench.timing import Setup


def tuner(setup: Setup) -> None:
    """The tuner's grid against pycocotools."""
    tune.run(setup.quick, (40,) if setup.quick else (5_000, 50_000), setup.seed)


SUITES = {
    'headline': heads.headline,
    'heads': heads.every_head,
    'shapes': heads.shapes,
    'drawn': heads.drawn,
    'rows': rows.rows,
    'masks': masks.masks,
    'batches': devices.batches,
    'counts': devices.counts,
    'options': options.options,
    'real': real.real_outputs,
    'functions': functions.functions,
    'tta': options.tta,
    'ensemble': scale.ensemble,
    'tune': tuner,
    'export': export.exported,
    'export-memory': export.memory,
    'stress': scale.stress,
    'tenfold': scale.tenfold,
    'startup': scale.startup,
    'end-to-end': real.end_to_end,
}


def main() -> int:
    summaries = (f'  {name:<12}{str(s.__doc__).splitlines()[0]}' for name, s in SUITES.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog='suites:\n' + '\n'.join(summaries),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument('suites', nargs='*', default='headline', choices=[*SUITES, 'all'])
    parser.add_argument('--device', default='cpu', help='cpu or cuda')
    parser.add_argument('--threads', type=int, default=1, help="torch's threads; 0 for all")
    parser.add_argument('--seed', type=int, default=0)
    parser.add_argument('--quick', action='store_true', help='tiny inputs: only checks the answers')
    args = parser.parse_args()
    if args.device.startswith('cuda') and not torch.cuda.is_available():
        parser.error('this torch sees no CUDA device')
    if args.threads:
        torch.set_num_threads(args.threads)
    warnings.simplefilter('ignore')
    where = torch.cuda.get_device_name() if args.device.startswith('cuda') else platform.machine()
    print(
        f'mmdet {mmdet.__version__}, torch {torch.__version__}, numba {numba.__version__}; '
        f'{where}, {torch.get_num_threads()} thread(s), seed {args.seed}'
    )
    chosen = [args.suites] if isinstance(args.suites, str) else args.suites
    for name in SUITES if 'all' in chosen else chosen:
        SUITES[name](Setup(args.device, args.seed, args.quick))
    return 0


if __name__ == '__main__':
    sys.exit(main())
