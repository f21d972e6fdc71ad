"""The text of tuned.py, and the few lines in which it differs from the user's config."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ...core.stages.order import class_lists
from ..literal import Labelled, literal
from ..score.trials import Setting, changed

TWO_STAGE_HINT = '# A two-stage detector takes them in test_cfg.rcnn: test_cfg=dict(rcnn=dict(...))'


def whole_config(settings: Mapping[str, Any], place: Sequence[str], test_cfg: Setting) -> str:
    """A whole config in one file, so that it holds ``--cfg-options`` and can be moved.

    The keys in ``place`` lead to the ``test_cfg``.
    """
    settings = replaced(settings, place, labelled(test_cfg))
    lines = [f'# Written by mmdet-postproc tune. The post-processing is in {".".join(place)}.']
    for key in dict.fromkeys(('custom_imports', 'model', *settings)):
        lines.append(f'{key} = {literal(settings[key])}')
    return '\n'.join(lines) + '\n'


def replaced(settings: Any, keys: Sequence[str], value: Any) -> Any:
    return {**settings, keys[0]: replaced(settings[keys[0]], keys[1:], value)} if keys else value


def changed_lines(base: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    """The lines that give ``settings`` in a config whose ``_base_`` has the others."""
    own = _override(base, settings)
    keys = (key for key in dict.fromkeys(('custom_imports', 'model', *own)) if key in own)
    return '\n'.join(f'{key} = {literal(own[key], compact=True)}' for key in keys)


def _override(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """mmdet merges a dict into its base's, so one that lacks a key of that must replace it."""
    if not set(old) <= set(new):
        return {'_delete_': True, **new}
    own = {}
    for key, value in new.items():
        if key not in old:
            own[key] = value
        elif isinstance(value, Mapping) and not isinstance(old[key], Mapping):
            own[key] = {'_delete_': True, **value}
        elif literal(value) != literal(old[key]):
            inner = _override(old[key], value) if isinstance(value, Mapping) else value
            if inner != {}:  # which is the same keys in another order
                own[key] = inner
    return own


def for_results(test_cfg: Setting) -> dict[str, Any]:
    """What was tuned on a results file. Without further suppression the config's own stays."""
    own = dict(test_cfg)
    nms = own.pop('nms')
    if nms is not None:
        own = dict(nms=dict(_delete_=True, **nms), **own)
    return dict(custom_imports=dict(imports=['mmdet_postproc']), model=dict(test_cfg=own))


def lines_to_paste(test_cfg: Setting) -> str:
    lines = [
        '# Written by mmdet-postproc tune --results. Paste these lines into a config whose _base_',
        "# is the detector's. mmdet-postproc check then names the plugin's head to add, if any.",
        TWO_STAGE_HINT,
        *(f'{key} = {literal(own)}' for key, own in for_results(labelled(test_cfg)).items()),
    ]
    return '\n'.join(lines) + '\n'


def labelled(test_cfg: Setting) -> Setting:
    """With a class's name beside its value."""
    own = test_cfg.get('postproc') or {}
    tables = class_lists(own) if own.get('class_names') else {}
    return changed(test_cfg, **{key: Labelled(own[key], own['class_names']) for key in tables})
