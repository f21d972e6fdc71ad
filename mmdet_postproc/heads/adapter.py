"""The adapter for the installed mmdet."""

from typing import TYPE_CHECKING

from ..stack import MMDET2

if MMDET2 and not TYPE_CHECKING:
    from .v2 import REGISTRY, PostProcMixin
else:
    from .v3 import REGISTRY, PostProcMixin

__all__ = ['REGISTRY', 'PostProcMixin']
