"""The model families that are known by name. Each module here lists its own in `FAMILIES`."""

import functools
import importlib
import pkgutil

from remotetune.recipes.models.families.base import Family


@functools.cache
def known_families() -> dict[str, Family]:
    """By `model_type`, in alphabetical order."""
    names = (module.name for module in pkgutil.iter_modules(__path__) if module.name != "base")
    modules = (importlib.import_module(f"{__name__}.{name}") for name in names)
    found = {family.model_type: family for module in modules for family in module.FAMILIES}
    return dict(sorted(found.items()))
