"""``results`` is the module for the installed mmdet."""

from typing import TYPE_CHECKING

from ...stack import MMDET2

if MMDET2 and not TYPE_CHECKING:
    from . import mmdet2 as results
else:
    from . import mmdet3 as results

__all__ = ['results']
