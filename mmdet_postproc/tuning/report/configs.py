"""The text of tuned.py, and the few lines in which it differs from the user's config."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ...core.stages.order import class_lists
from ..literal import Labelled, literal
from ..score.trials import Setting, changed

TWO_STAGE_HINT = '# A two-stage detector takes them in test_cfg.rcnn: test_cfg=dict(rcnn=dict(...))'


def whole_config(settings: Mapping[str, object], place: Sequence[str], test_cfg: Setting) -> str:
    """The source of a self-contained config, which includes ``--cfg-options`` and can be moved.

    ``place`` is the path of keys to the ``test_cfg``.
    """
    settings = replaced(settings, place, labelled(test_cfg))
    lines = [f'# Written by mmdet-postproc tune. The post-processing is in {".".join(place)}.']
    for key in dict.fromkeys(('custom_imports', 'model', *settings)):
        lines.append(f'{key} = {literal(settings[key])}')
    return '\n'.join(lines) + '\n'


def replaced(settings: Mapping[str, Any], keys: Sequence[str], value: object) -> dict[str, object]:
    """A copy of a nested config with ``value`` at this path of keys."""
    key, *rest = keys
    return {**settings, key: replaced(settings[key], rest, value) if rest else value}


def changed_lines(base: Mapping[str, object], settings: Mapping[str, object]) -> str:
    """The source lines that turn a ``_base_`` config equal to ``base`` into ``settings``."""
    override = _override(base, settings)
    keys = (key for key in dict.fromkeys(('custom_imports', 'model', *override)) if key in override)
    return '\n'.join(f'{key} = {literal(override[key], compact=True)}' for key in keys)


def _override(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, object]:
    """The minimal override. mmdet merges dicts, so removing a key needs ``_delete_``."""
    if not set(old) <= set(new):
        return {'_delete_': True, **new}
    override: dict[str, object] = {}
    for key, value in new.items():
        if key not in old:
            override[key] = value
        elif isinstance(value, Mapping) and not isinstance(old[key], Mapping):
            override[key] = {'_delete_': True, **value}
        elif literal(value) != literal(old[key]):
            inner = _override(old[key], value) if isinstance(value, Mapping) else value
            if inner != {}:  # empty if only the order of the keys differs
                override[key] = inner
    return override


def for_results(test_cfg: Setting) -> dict[str, object]:
    """The config fragment for a results file. It sets ``nms`` only if the search added one."""
    tuned = dict(test_cfg)
    nms = tuned.pop('nms')
    if nms is not None:
        tuned = dict(nms=dict(_delete_=True, **nms), **tuned)
    return dict(custom_imports=dict(imports=['mmdet_postproc']), model=dict(test_cfg=tuned))


def lines_to_paste(test_cfg: Setting) -> str:
    lines = [
        '# Written by mmdet-postproc tune --results. Paste these lines into a config whose _base_',
        "# is the detector's. mmdet-postproc check then names the plugin's head to add, if any.",
        TWO_STAGE_HINT,
        *(f'{key} = {literal(value)}' for key, value in for_results(labelled(test_cfg)).items()),
    ]
    return '\n'.join(lines) + '\n'


def labelled(test_cfg: Setting) -> Setting:
    """Mark per-class lists so that each value is written with its class name."""
    postproc = test_cfg.get('postproc') or {}
    tables = class_lists(postproc) if postproc.get('class_names') else {}
    return changed(
        test_cfg,
        nms=None,
        **{key: Labelled(postproc[key], postproc['class_names']) for key in tables},
    )
