"""Importing one module as soon as another has been imported."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def import_after(first: str, second: str) -> None:
    if first in sys.modules:
        importlib.import_module(second)
    else:
        sys.meta_path.insert(0, _Follower(first, second))


class _Follower:
    """A finder that leaves the finding to the others."""

    def __init__(self, first: str, second: str) -> None:
        self.first, self.second = first, second
        self.is_searching = False

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self.first or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_both(module: ModuleType) -> None:
                execute(module)
                importlib.import_module(self.second)

            spec.loader.exec_module = execute_both
        return spec
