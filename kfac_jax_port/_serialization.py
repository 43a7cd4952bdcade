"""Teaching `flax.serialization` our types, whether Flax is imported before this package or after it.

Unlike Orbax it does not go by the pytree. Importing Flax here would slow those who never use it.
"""

import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

_MODULE = "flax.serialization"


def with_flax(register: Callable[[ModuleType], None]) -> None:
    """Calls `register(flax.serialization)` now, or as soon as that has been imported."""
    if serialization := sys.modules.get(_MODULE):
        register(serialization)
    else:
        _finder.waiting.append(register)
        if _finder not in sys.meta_path:
            sys.meta_path.insert(0, _finder)


class _Finder:
    """Finds that one module as Python would, and makes the waiting calls once it has run."""

    def __init__(self) -> None:
        self.waiting: list[Callable[[ModuleType], None]] = []

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name == _MODULE else None
        if spec is not None:
            run = spec.loader.exec_module

            def run_and_register(module: ModuleType) -> None:
                run(module)
                for register in self.waiting if module.__name__ == _MODULE else ():  # loaders may be shared
                    register(module)

            spec.loader.exec_module = run_and_register
        return spec


_finder = _Finder()
