"""Importing one module as soon as another has been imported."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def import_after(trigger: str, dependent: str) -> None:
    """Import the module ``dependent`` right after ``trigger``, or now if that is imported."""
    if trigger in sys.modules:
        importlib.import_module(dependent)
    else:
        sys.meta_path.insert(0, _PostImportFinder(trigger, dependent))


class _PostImportFinder:
    """Delegates to the other finders, and wraps the loader that they return."""

    def __init__(self, trigger: str, dependent: str) -> None:
        self.trigger, self.dependent = trigger, dependent
        self.is_searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self.trigger or self.is_searching:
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
                importlib.import_module(self.dependent)

            spec.loader.exec_module = execute_both
        return spec
