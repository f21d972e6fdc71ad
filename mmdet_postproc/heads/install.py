"""Importing this registers the plugin's classes with mmdet, and installs the guards."""

from ..stack import MMDET2
from . import guards, twins
from .hooks import REGISTRY

for _cls in (*twins.MIXINS.values(), *twins.TWINS.values()):
    REGISTRY.register_module(module=_cls)
if not MMDET2:
    from ..views import mmdet3 as tta

    REGISTRY.register_module(module=tta.PostProcTTAModel)
    tta.keep_flips_in_views()
guards.install()
