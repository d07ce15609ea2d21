"""Where jobs run."""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from remotetune.env_vars import user_env_vars
from remotetune.errors import TargetError, suggestion
from remotetune.execution.targets.base import Target

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINTS = "remotetune.targets"

_PLAIN = {"local": "LocalTarget", "simulate": "SimulateTarget"}
_SCHEMES = {"ssh": "SshTarget", "ray": "RayTarget", "slurm": "SlurmTarget", "gke": "GkeTarget"}


def choose(name: str | None) -> Target:
    """The named target, or else the user's default."""
    variables = user_env_vars()
    name = name or variables.get("REMOTETUNE_TARGET")
    return named(name or ("gke://" if variables.get("KINETIC_PROJECT") else "local"))


def named(name: str) -> Target:
    """The target that `target=name` means."""
    scheme, is_url, _ = name.partition("://")
    if kind := (_SCHEMES if is_url else _PLAIN).get(scheme):
        make = getattr(importlib.import_module(f"{__name__}.{scheme}"), kind)
        built_in: Target = make(name) if is_url else make()
        return built_in
    from importlib import metadata

    added = metadata.entry_points(group=ENTRY_POINTS)
    if scheme in added.names:
        return _added(added[scheme], name)
    known = [*_PLAIN, *(f"{scheme}://" for scheme in (*_SCHEMES, *sorted(added.names)))]
    hint = suggestion(scheme + is_url, known)
    if scheme in ("http", "https"):
        hint = " For a Ray cluster, write 'ray://host:port'."
    elif not is_url and not hint:
        hint = f" For a machine of that name, write 'ssh://{name}'."
    raise TargetError(
        f"There is no target {scheme + is_url!r}.{hint}\n  Choose from: {', '.join(known)}"
    )


def _added(entry: "EntryPoint", name: str) -> Target:
    try:
        make: Callable[[str], Target] = entry.load()
    except Exception as error:
        raise TargetError(
            f"The target {entry.name} comes from {entry.value}, which cannot be loaded: {error!r}\n"
            "  Reinstall the package that adds it."
        ) from error
    return make(name)
