"""Acts on a library when the function imports it, so that a job which does not is spared that."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

Hook = Callable[[ModuleType], None]


def when_imported(name: str, hook: Hook) -> None:
    """Call `hook` with the module, once: now if that is loaded, and otherwise when it has been."""
    if loaded := sys.modules.get(name):
        hook(loaded)
        return
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _finder.hooks.setdefault(name, []).append(hook)


class _Finder:
    """wrapt has such hooks, but every job's environment would have to hold it, and importing it
    would be a sixth of a short job's time.
    """

    def __init__(self) -> None:
        self.hooks: dict[str, list[Hook]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.hooks or not (spec := PathFinder.find_spec(name, path)):
            return None
        if not spec.loader:  # A namespace package runs no code.
            return None
        loader: Any = spec.loader
        run = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            run(module)
            for hook in self.hooks.pop(name, []):
                hook(module)

        loader.exec_module = exec_module
        return spec


_finder = _Finder()
