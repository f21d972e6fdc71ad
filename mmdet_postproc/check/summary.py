"""The stages in force, in words."""

from __future__ import annotations

from typing import Any, Iterator, Sequence

import numpy as np

from ..core.options import Selection, Stages
from ..core.options.settings import UNLIMITED
from ..heads.asking import Answer
from ..runtime.names import listed

_SCOPES = {
    'level': 'candidates of each level',
    'image': 'candidates of the image',
    'priors': 'priors of each level',
}


def describe(answer: Answer, names: Sequence[str]) -> Iterator[tuple[str, str]]:
    """``names`` is empty where neither the config nor the checkpoint names the classes."""
    options = answer.options
    if names:
        yield 'classes', listed(names)
    if answer.selected_by_plugin:
        yield from _selection(options.selection)
    else:
        yield 'selection', "the head's own code, at its own speed; see postproc_decode"
    yield from _stages(options.stages, names)
    yield 'extra_fields', ', '.join(options.extra_fields) or 'none'


def _selection(selection: Selection) -> Iterator[tuple[str, str]]:
    yield 'multi_label', str(selection.multi_label)
    if selection.factor_thr is not None:
        yield 'factor', f'>= {selection.factor_thr:g}'
    sign = '>=' if selection.inclusive else '>'
    floor = f'{sign} {selection.score_thr:g}, threshold_on={selection.threshold_on}'
    yield 'score_thr', 'none' if selection.score_thr == -1 else floor
    ranking = f' {_SCOPES[selection.topk_scope]}, topk_on={selection.topk_on}'
    yield 'nms_pre', _value(selection.nms_pre) + ranking * (selection.nms_pre != UNLIMITED)


def _stages(stages: Stages, names: Sequence[str]) -> Iterator[tuple[str, str]]:
    yield 'max_candidates', _value(stages.max_candidates)
    name, exponents, _ = stages.fusion
    yield 'fusion', name + (': cls^{:g} * factor^{:g}'.format(*exponents) if exponents else '')
    yield 'min_bbox_size', _value(stages.min_bbox_size)
    yield 'consensus', _value(stages.consensus or None)
    nms = stages.suppression
    if nms is None:
        yield 'nms', 'none'
    else:
        keys = dict(nms.params, class_agnostic=nms.class_agnostic)
        if nms.type == 'wbf':
            keys['conf_type'] = keys['conf_type'] or 'max'
        if nms.max_num != UNLIMITED:
            keys['max_num'] = nms.max_num
        yield 'nms', f'{nms.type}: ' + ', '.join(f'{k}={_value(v, names)}' for k, v in keys.items())
    if stages.class_groups is not None:
        groups = (np.flatnonzero(stages.class_groups == g) for g in np.unique(stages.class_groups))
        named = [[names[i] if names else int(i) for i in own] for own in groups if len(own) > 1]
        yield 'class_groups', str(named)
    voting = stages.voting
    yield 'voting', 'none' if voting is None else f'{voting.method}, voting_iou={voting.iou:g}'
    yield 'box_correction', _value(stages.box_correction, names)
    yield 'calibration', str(stages.calibration or 'none')
    for key, value in stages.limits._asdict().items():
        yield key, _value(value, names)


def _value(value: Any, names: Sequence[str] = ()) -> str:
    if isinstance(value, np.ndarray):
        entries = [_value(entry) for entry in value.tolist()] or ['none']
        usual = max(sorted(set(entries)), key=entries.count)
        named = zip(names or [f'class {label}' for label in range(len(entries))], entries)
        if entries.count(usual) == 1 < len(entries):
            return ', '.join(f'{name}: {entry}' for name, entry in named)
        others = [f'{name}: {entry}' for name, entry in named if entry != usual]
        return usual + f' ({", ".join(others)})' * bool(others)
    if isinstance(value, list):
        return f'({", ".join(map(_value, value))})'
    if value is None or value in (UNLIMITED, -np.inf):
        return 'none'
    return f'{value:g}' if isinstance(value, float) else str(value)
