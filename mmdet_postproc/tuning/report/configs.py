"""The text of tuned.py."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ...core.options.per_class import class_lists
from ..literal import Labelled, literal
from ..score.trials import Setting, changed


def whole_config(settings: Mapping[str, Any], place: Sequence[str], test_cfg: Setting) -> str:
    """A whole config in one file, so that it holds ``--cfg-options`` and can be moved.

    The keys in ``place`` lead to the ``test_cfg``.
    """
    settings = _replaced(settings, place, labelled(test_cfg))
    lines = [f'# Written by mmdet-postproc tune. The post-processing is in {".".join(place)}.']
    for key in dict.fromkeys(('custom_imports', 'model', *settings)):
        lines.append(f'{key} = {literal(settings[key])}')
    return '\n'.join(lines) + '\n'


def _replaced(settings: Any, keys: Sequence[str], value: Any) -> Any:
    return {**settings, keys[0]: _replaced(settings[keys[0]], keys[1:], value)} if keys else value


def lines_to_paste(test_cfg: Setting) -> str:
    """What was tuned on a results file. Without further suppression the config's own stays."""
    own = labelled(test_cfg)
    nms = own.pop('nms')
    if nms is not None:
        own = dict(nms=dict(_delete_=True, **nms), **own)
    return (
        '# Written by mmdet-postproc tune --results. Paste it into a config whose _base_ is the\n'
        "# detector's. mmdet-postproc check then names the plugin's head to add, if it lacks one.\n"
        "custom_imports = dict(imports=['mmdet_postproc'])\n"
        f'model = {literal(dict(test_cfg=own))}\n'
    )


def labelled(test_cfg: Setting) -> Setting:
    """With a class's name beside its value."""
    own = test_cfg.get('postproc') or {}
    tables = class_lists(own) if own.get('class_names') else {}
    return changed(test_cfg, **{key: Labelled(own[key], own['class_names']) for key in tables})
