"""From a head's ``test_cfg`` to checked, immutable options."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping, NamedTuple

from ..errors import OptionError
from .config import values
from .config.traits import HeadTraits
from .config.typos import misspelt_key
from .config.values import refuse
from .stages.base import UnderTTA
from .stages.order import STOCK_KEYS, Stages, postproc_keys

CFG_KEYS = ('score_thr', 'nms_pre', *STOCK_KEYS, 'postproc', 'tta_cfg')
POSTPROC_KEYS = (
    *('threshold_on', 'topk_on', 'multi_label'),
    *postproc_keys(*UnderTTA),
    *('extra_fields', 'class_names'),
)
EXTRA_FIELDS = ('class_scores', 'prior_inds', 'levels')


class Selection(NamedTuple):
    """How candidates are chosen from a head's outputs, before any box is decoded."""

    score_thr: float
    #: Whether a score that equals ``score_thr`` passes.
    inclusive: bool
    #: The score that ``score_thr`` tests: 'cls' or 'fused'.
    threshold_on: str
    #: A threshold for the score factor, which only YOLOv3 has.
    factor_thr: float | None
    nms_pre: int
    #: The score that ``nms_pre`` ranks: 'cls' or 'fused'.
    topk_on: str
    #: See ``HeadTraits.topk_scope``.
    topk_scope: str
    multi_label: bool


@dataclass(frozen=True, eq=False)
class Options:
    """A checked ``test_cfg``."""

    selection: Selection
    stages: Stages
    extra_fields: tuple[str, ...]
    #: The config has an ``nms`` key, even if it is None. A training-only config may lack it.
    has_nms_key: bool
    #: The keys of ``postproc`` that the config or the user's class has set.
    given_keys: frozenset[str]

    def require_nms_key(self) -> None:
        """Raise ``OptionError`` if the config has no ``nms`` key, which prediction needs."""
        if not self.has_nms_key:
            raise OptionError('test_cfg has no nms: give one, or nms=None to skip suppression')

    def unexportable(self) -> list[str]:
        """Each setting that cannot be exported, with the reason."""
        reasons = list(filter(None, (stage.unexportable() for stage in self.stages)))
        if self.extra_fields:
            reasons.append('extra_fields (the graph gives only boxes, scores and labels)')
        return reasons


def parse(cfg: Mapping[str, object] | None, head: HeadTraits, key: str = 'test_cfg') -> Options:
    """Check a head's ``test_cfg`` and fill in the head's own defaults.

    Args:
        cfg: The ``test_cfg``.
        head: The head's defaults and capabilities.
        key: The name of ``cfg`` in error messages.

    Raises:
        OptionError: For a key or a value that is not allowed.
    """
    cfg = {**dict(head.cfg_defaults), **values.section(key, cfg)}
    _refuse_misplaced_keys(key, cfg, head)
    postproc_key = f'{key}.postproc'
    postproc = values.section(postproc_key, cfg.get('postproc'))
    values.known_keys(postproc_key, postproc, POSTPROC_KEYS)
    given_keys = [name for name in postproc if postproc[name] is not None]
    for name in given_keys:
        if name in head.unsupported_keys:
            refuse(f'{postproc_key}.{name}', postproc[name], 'it has no meaning for this head')
    stages = Stages.parse(cfg, head, key)
    return Options(
        selection=_selection(key, cfg, postproc, head),
        stages=stages,
        extra_fields=_extra_fields(
            f'{postproc_key}.extra_fields', postproc.get('extra_fields'), head
        ),
        has_nms_key='nms' in cfg,
        given_keys=head.declared.union(given_keys),
    )


def _refuse_misplaced_keys(key: str, cfg: Mapping[str, object], head: HeadTraits) -> None:
    """Other code keeps its keys in ``test_cfg`` too, so an unknown key is not always an error."""
    for name, value in cfg.items():
        if name == 'tta_cfg' and not head.has_tta_cfg:
            refuse(f'{key}.{name}', value, 'this head merges no views; on mmdet 3 use tta_model')
        if name in CFG_KEYS or name == head.factor_thr_key:
            continue
        if name in POSTPROC_KEYS and not head.shares_cfg:
            refuse(f'{key}.{name}', value, f'it belongs in {key}.postproc')
        intended = misspelt_key(str(name), CFG_KEYS)
        if intended is not None:
            refuse(f'{key}.{name}', value, f'unknown key; did you mean {intended!r}?')


def _or(value: object, default: object) -> object:
    return default if value is None else value


def _selection(
    key: str, cfg: Mapping[str, object], postproc: Mapping[str, object], head: HeadTraits
) -> Selection:
    def score_kind(name: str, default: str) -> str:
        return values.choice(
            f'{key}.postproc.{name}', _or(postproc.get(name), default), ('cls', 'fused')
        )

    factor_thr = None
    if head.factor_thr_key:
        threshold = _or(cfg.get(head.factor_thr_key), -1)
        factor_thr = (
            max(values.number(f'{key}.{head.factor_thr_key}', threshold, high=1), 0) or None
        )
    multi_label = _or(postproc.get('multi_label'), head.multi_label)
    return Selection(
        score_thr=values.number(f'{key}.score_thr', _or(cfg.get('score_thr'), 0), -1, 1),
        inclusive=head.inclusive,
        threshold_on=score_kind('threshold_on', head.threshold_on),
        factor_thr=factor_thr,
        nms_pre=values.stock_count(key, cfg, 'nms_pre', head),
        topk_on=score_kind('topk_on', head.topk_on),
        topk_scope=head.topk_scope,
        multi_label=values.flag(f'{key}.postproc.multi_label', multi_label),
    )


def _extra_fields(key: str, value: object, head: HeadTraits) -> tuple[str, ...]:
    names = [value] if isinstance(value, str) else _or(value, [])
    if not values.is_sequence(names):
        refuse(key, value, f'give a list of any of {", ".join(EXTRA_FIELDS)}')
    if len(names) and not head.has_fields:
        refuse(key, value, "it needs mmdet 3: mmdet 2's results hold only boxes, scores and labels")
    fields = [name for name in EXTRA_FIELDS if name not in head.unsupported_keys]
    return tuple(values.choice(key, name, fields) for name in names)
