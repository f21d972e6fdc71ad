"""The adapter for mmdet 2."""

from mmdet.models.builder import HEADS as REGISTRY

from . import layers  # noqa: F401  (importing registers them)
from .mixin import PostProcMixin

__all__ = ['REGISTRY', 'PostProcMixin']
