"""Teaching Flax and Keras to store our types, whether they are imported before this package or after it.

Importing them here would slow those who never use them.
"""

import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any


def when_imported(name: str, register: Callable[[ModuleType], None]) -> None:
    """Calls `register` with the module of that name: now if it is there, and whenever it is imported."""
    if module := sys.modules.get(name):
        register(module)
    _finder.waiting.setdefault(name, []).append(register)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


class _Finder:
    """Finds those modules as Python would, and makes the waiting calls once one has run."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[ModuleType], None]]] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name in self.waiting else None
        if spec is not None and spec.loader is not None:
            run = spec.loader.exec_module

            def run_and_register(module: ModuleType) -> None:
                run(module)
                if module.__name__ == name:  # loaders may be shared
                    for register in self.waiting[name]:
                        register(module)

            spec.loader.exec_module = run_and_register
        return spec


_finder = _Finder()
