"""Where jobs run."""

import importlib
import pkgutil
from collections.abc import Callable

from remotetune.env_vars import user_env_vars
from remotetune.errors import TargetError, suggestion
from remotetune.execution.targets import schemes
from remotetune.execution.targets.base import Target

ENTRY_POINTS = "remotetune.targets"

# The two that have a name and no URL.
_PLAIN = {"local": "LocalTarget", "simulate": "SimulateTarget"}


def choose(name: str | None) -> Target:
    """The named target, or else the user's default."""
    variables = user_env_vars()
    name = name or variables.get("REMOTETUNE_TARGET")
    return named(name or ("gke://" if variables.get("KINETIC_PROJECT") else "local"))


def named(name: str) -> Target:
    """Return the target that `target=name` means, without contacting it.

    Raises:
        TargetError: There is no such target, or its URL is not valid.
    """
    if name in _PLAIN:
        plain: Target = getattr(importlib.import_module(f"{__name__}.{name}"), _PLAIN[name])()
        return plain
    return _maker(name)(name)


def _schemes() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(schemes.__path__)]


def _maker(name: str) -> Callable[[str], Target]:
    make: Callable[[str], Target]
    scheme, is_url, _ = name.partition("://")
    if is_url and scheme in _schemes():
        make = importlib.import_module(f"{schemes.__name__}.{scheme}").make
        return make
    from importlib import metadata

    added = metadata.entry_points(group=ENTRY_POINTS)
    if scheme in added.names:
        try:
            make = added[scheme].load()
        except Exception as error:
            raise TargetError(
                f"The target {scheme} comes from {added[scheme].value}, which cannot be loaded: "
                f"{error!r}\n  Reinstall the package that adds it."
            ) from error
        return make
    known = [*_PLAIN, *(f"{scheme}://" for scheme in (*_schemes(), *sorted(added.names)))]
    hint = suggestion(scheme + is_url, known)
    if scheme in ("http", "https"):
        hint = " For a Ray cluster, write 'ray://host:port'."
    elif not is_url and not hint:
        hint = f" For a machine of that name, write 'ssh://{name}'."
    raise TargetError(
        f"There is no target {scheme + is_url!r}.{hint}\n  Choose from: {', '.join(known)}"
    )
