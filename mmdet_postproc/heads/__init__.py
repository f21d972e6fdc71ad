"""The plugin inside mmdet. Importing this registers it, and installs the guards."""

from __future__ import annotations

from ..stack import MMDET2
from . import guards
from .adapter import REGISTRY, PostProcMixin
from .engine import Picks
from .twins import TWINS

EXPORTS: dict[str, type] = {'PostProcMixin': PostProcMixin, **TWINS}
if not MMDET2:
    from .v3.tta import PostProcTTAModel

    EXPORTS['PostProcTTAModel'] = PostProcTTAModel
for _exported in EXPORTS.values():
    REGISTRY.register_module(module=_exported)
EXPORTS['Picks'] = Picks
guards.install()
