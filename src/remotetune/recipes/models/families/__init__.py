"""The model families that are known by name. Each module here lists its own in `FAMILIES`."""

import functools
import importlib
import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from remotetune.recipes.models.families.base import Family


@functools.cache
def known_families() -> dict[str, Family]:
    """By `model_type`, in alphabetical order."""
    names = (module.name for module in pkgutil.iter_modules(__path__) if module.name != "base")
    modules = (importlib.import_module(f"{__name__}.{name}") for name in names)
    found = {family.model_type: family for module in modules for family in module.FAMILIES}
    return dict(sorted(found.items()))


def family_of(config: Mapping[str, Any]) -> Family:
    """From config.json."""
    name = str(config.get("model_type"))
    family = known_families().get(name) or Family(name)
    if not family.holds:
        return family
    held = (config.get("text_config") or {}).get("model_type", family.holds[0])
    if held not in family.holds:
        return Family(name, layers_path=family.layers_path)
    return replace(
        known_families()[held],
        model_type=name,
        layers_path=family.layers_path,
        tower_parameters=family.tower_parameters,
    )
