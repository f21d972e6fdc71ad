"""Importing optional dependencies."""

from __future__ import annotations

import importlib
from types import ModuleType


def import_extra(name: str) -> ModuleType:
    """Import a library of the ``tune`` extra. If it is missing, the error gives the pip command."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}. Install the extra: pip install 'mmdet-postproc[tune]'", name=error.name
        ) from error
