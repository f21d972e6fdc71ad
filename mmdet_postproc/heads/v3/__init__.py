"""The adapter for mmdet 3."""

from mmdet.registry import MODELS as REGISTRY

from . import layers  # noqa: F401  (importing registers them)
from .mixin import PostProcMixin

__all__ = ['REGISTRY', 'PostProcMixin']
