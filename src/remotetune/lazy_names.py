"""Loads a package's public names on first use."""

import importlib
from collections.abc import Callable
from types import FunctionType


def loader(package: str, homes: dict[str, str], public: list[str]) -> Callable[[str], object]:
    """The package's `__getattr__`. A public name with no home is a submodule."""

    def load(name: str) -> object:
        if name not in public:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f"{package}.{homes.get(name, name)}")
        found = getattr(module, name) if name in homes else module
        # Pickles then hold the public name. A class sets its own, as users get it unnamed too.
        if isinstance(found, FunctionType):
            found.__module__ = package
        return found

    return load
