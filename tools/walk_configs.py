"""Count the configs shipped with mmdet 3 that are served, refused and broken.

    python tools/walk_configs.py
    python tools/walk_configs.py --every 20

A served config's twins are built and compared with its stock heads, once for each distinct head and
test_cfg. Dense heads, RPNs and RoI heads run their layers with random weights; query heads get
generated outputs. Masks are covered by the tests. Each detector type is also built in full, with an
option. A full run takes a few minutes, and exits with 1 if any config is broken.
"""

from __future__ import annotations

import argparse
import collections
import sys
import warnings
from pathlib import Path
from typing import Any, Iterable, Mapping

import numpy as np
import torch
from bench import row_heads, zoo
from torch import nn

from mmdet_postproc import InputError, OptionError, PostProcQueryMixin, runtime
from mmdet_postproc.heads.twins import twin_of
from mmdet_postproc.runtime.sites import Site, at

_METAS = [zoo.meta(120, 155)]
#: Keys that do not affect the boxes, and are ignored when deduplicating heads.
_IRRELEVANT_KEYS = ('init_cfg', 'train_cfg', 'mask_head', 'mask_roi_extractor', 'mask_thr_binary')


def outcome(path: Path, compared: dict[str, str | None], built: set[str]) -> tuple[str, str]:
    """Return 'served', 'refused', 'broken', 'unreadable' or 'no model', and the reason."""
    try:
        config = zoo.Config.fromfile(str(path), import_custom_modules=False)
    except Exception:  # a few name a base that is not there
        return 'unreadable', ''
    if 'model' not in config:
        return 'no model', ''
    try:
        first, *others = runtime.head_sites(config)
        first.twin_type()
    except InputError as error:
        return 'refused', str(error).rpartition('. mmdet_postproc ')[2]
    for site in (first, *(site for site in others if twin_of(site.cls))):
        head, test_cfg = at(config, site.head), at(config, site.test_cfg)
        key = repr(
            [
                {k: v for k, v in cfg.items() if k not in _IRRELEVANT_KEYS}
                for cfg in (head, test_cfg)
            ]
        )
        if key not in compared:
            mismatch = difference(site, _for_the_cpu(head), test_cfg)
            if mismatch is not None and 'iou_threshold' in (test_cfg.get('nms') or {}):
                # mmcv separates classes by shifting their boxes, which rounds each IoU. Retry with
                # a slightly higher threshold, in case that rounding decided a borderline pair.
                nms = dict(test_cfg.nms, iou_threshold=test_cfg.nms.iou_threshold + 0.002)
                mismatch = difference(site, _for_the_cpu(head), dict(test_cfg, nms=nms))
            compared[key] = mismatch
        if compared[key] is not None:
            return 'broken', f'{path.relative_to(zoo.PACKAGED)}: {compared[key]}'
    if at(config, first.test_cfg).get('chunked_size', 0) > 0:
        return 'refused', 'with chunked_size, the twin equals stock and takes no options'
    kind = repr([at(config, first.head[:-1])['type'], first.cls])
    if kind not in built:
        try:
            build_with_an_option(config, first)
            built.add(kind)
        except OptionError as error:
            return 'broken', f'{path.relative_to(zoo.PACKAGED)}: {error}'
        except (ImportError, OSError, RuntimeError):  # it lacks a package or a file: try the next
            pass
    return 'served', ''


def build_with_an_option(config: zoo.Config, site: Site) -> None:
    """Check that no other part of the detector rejects an option in the shared ``test_cfg``."""
    plugin = runtime.to_plugin(config)
    at(plugin, site.test_cfg)['postproc'] = dict(conf_thr=0.1)
    detector = at(plugin, site.head[:-1])
    if 'teacher_ckpt' in detector:  # which would be downloaded
        detector['teacher_ckpt'] = None
    if 'teacher_config' in detector:
        detector['teacher_config'] = str(zoo.PACKAGED.parent / detector['teacher_config'])
    zoo.REGISTRY.build(detector)


def _for_the_cpu(part: object) -> Any:
    """Replace the layers that need CUDA or several processes with plain ones."""
    if isinstance(part, (list, tuple)):
        return type(part)(map(_for_the_cpu, part))
    if not isinstance(part, dict):
        return part
    if 'DeformRoIPool' in str(part.get('type')):
        return dict(type='RoIAlign', output_size=part['output_size'])
    if 'SyncBN' in str(part.get('type')):
        return dict(type='BN')
    return {key: _for_the_cpu(value) for key, value in part.items()}


def difference(site: Site, head: Mapping[str, Any], test_cfg: Mapping[str, Any]) -> str | None:
    """Describe how a twin's detections differ from the stock head's, or return None."""
    try:
        if site.key == 'rpn_head':
            head = dict(head, num_classes=1)  # as the detector sets it
        stock, twin = (row_heads.build_head(head, test_cfg, kind) for kind in (None, True))
        twin.load_state_dict(stock.state_dict(), strict=True)
        is_query = isinstance(twin, PostProcQueryMixin)
        expected, actual = (detections(site, module, is_query) for module in (stock, twin))
    except Exception as error:  # whatever it is, the config does not work
        return f'{type(error).__name__}: {error}'
    if len(expected.scores) == 0:
        return 'stock finds nothing, so there is nothing to compare'
    decays = (test_cfg.get('nms') or {}).get('type') == 'soft_nms'
    return zoo.mismatch(actual, expected, test_cfg.get('max_per_img'), 1e-2 if decays else 1e-5)


@torch.no_grad()
def detections(site: Site, head: nn.Module, is_query: bool) -> zoo.Result:
    if site.key == 'roi_head':
        head.mask_head = None
        branches = head.num_branch if getattr(head, 'test_branch_idx', 0) == -1 else 1
        count = 300 if 'Sparse' in site.cls.__name__ else 12
        results = row_heads.predict_roi(
            row_heads.confident(head), _METAS * branches, [count] * branches
        )
    elif is_query:
        results = row_heads.predict_query(head, row_heads.query_outputs(head, 900, 0), _METAS)
    else:
        head.loss_cls = getattr(head, 'loss_cls', None)  # stock SSD cannot predict without one
        results = zoo.predict(head, _spread_scores(head(_features(head))), _METAS, rescale=True)
    return zoo.unpack(results[0])


def _features(head: nn.Module) -> list[torch.Tensor]:
    torch.manual_seed(0)
    strides = (getattr(head, 'square_anchor_generator', None) or head.prior_generator).strides
    channels = np.broadcast_to(head.in_channels, len(strides))
    sizes = ([max(side // stride, 3) for side in (32, 48)] for stride, _ in strides)
    return [torch.randn(1, int(count), *size) for count, size in zip(channels, sizes)]


def _spread_scores(outputs: tuple) -> tuple:
    """Spread out an untrained head's nearly equal scores, since stock breaks ties arbitrarily."""
    are_scores = all(level.min() >= 0 for level in outputs[0])
    logits = [2 * (level - level.mean()) / level.std() - 4 for level in outputs[0]]
    return [level.sigmoid() for level in logits] if are_scores else logits, *outputs[1:]


def walk(paths: Iterable[Path]) -> int:
    compared: dict[str, str | None] = {}
    built: set[str] = set()
    with runtime.quiet():
        outcomes = collections.Counter(outcome(path, compared, built) for path in paths)
    kinds = collections.Counter(kind for kind, _ in outcomes.elements())
    total = kinds['served'] + kinds['refused'] + kinds['broken']
    for kind in ('served', 'refused', 'broken'):
        print(f'{kinds[kind]:4} of {total} {kind} ({kinds[kind] / total:.1%})')
        for (outcome_kind, reason), count in outcomes.most_common():
            if outcome_kind == kind and reason:
                print(f'     {count:4}  {reason}')
    print(f'mmdet cannot read {kinds["unreadable"]} more, and {kinds["no model"]} have no model.')
    print(f'{len(compared)} distinct heads were compared with stock.')
    print(f'{len(built)} kinds of detector were built whole, with an option.')
    return int(kinds['broken'] > 0)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument('--every', type=int, default=1, metavar='N', help='only every Nth config')
    parser.add_argument('--start', type=int, default=0, metavar='N', help='from the Nth on')
    args = parser.parse_args()
    warnings.simplefilter('ignore')
    paths = sorted(path for path in zoo.PACKAGED.rglob('*.py') if '_base_' not in path.parts)
    return walk(paths[args.start :: args.every])


if __name__ == '__main__':
    sys.exit(main())
