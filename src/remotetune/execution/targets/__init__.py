"""Where jobs run."""

import pkgutil
from importlib import import_module
from typing import cast

from remotetune.env_vars import user_env_vars
from remotetune.errors import TargetError, suggestion
from remotetune.execution.targets import schemes
from remotetune.execution.targets.base import Target

ENTRY_POINTS = "remotetune.targets"

# The two that have a name and no URL.
_PLAIN = {"local": "LocalTarget", "simulate": "SimulateTarget"}


def choose(name: str | None) -> Target:
    """The named target, or else the user's default."""
    env_vars = user_env_vars()
    name = name or env_vars.get("REMOTETUNE_TARGET")
    return named(name or ("gke://" if env_vars.get("KINETIC_PROJECT") else "local"))


def named(name: str) -> Target:
    """Return the target that `target=name` means, without contacting it.

    Raises:
        TargetError: There is no such target, or its URL is not valid.
    """
    scheme, is_url, _ = name.partition("://")
    if name in _PLAIN:
        return cast(Target, getattr(import_module(f"{__name__}.{name}"), _PLAIN[name])())
    if is_url and scheme in _schemes():
        return cast(Target, import_module(f"{schemes.__name__}.{scheme}").make(name))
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
        return cast(Target, make(name))
    known = [*_PLAIN, *(f"{scheme}://" for scheme in (*_schemes(), *sorted(added.names)))]
    hint = suggestion(scheme + is_url, known)
    if scheme in ("http", "https"):
        hint = " For a Ray cluster, write 'ray://host:port'."
    elif not is_url and not hint:
        hint = f" For a machine of that name, write 'ssh://{name}'."
    choices = ", ".join(known)
    raise TargetError(f"There is no target {scheme + is_url!r}.{hint}\n  Choose from: {choices}")


def _schemes() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(schemes.__path__)]
