"""Where jobs run."""

from collections.abc import Callable

from remotetune.errors import TargetError, suggestion
from remotetune.execution.targets.base import Target
from remotetune.execution.targets.local import LocalTarget
from remotetune.execution.targets.simulate import SimulateTarget
from remotetune.variables import user_variables

_TARGETS: dict[str, Callable[[], Target]] = {"local": LocalTarget, "simulate": SimulateTarget}


def choose(name: str | None) -> Target:
    """The named target, or else the user's default."""
    variables = user_variables()
    name = name or variables.get("REMOTETUNE_TARGET")
    if not name and variables.get("KINETIC_PROJECT"):
        raise TargetError(
            "KINETIC_PROJECT is set, which asks for GKE, and this version has no GKE target.\n"
            "  To run on this machine, pass target='local' or set REMOTETUNE_TARGET=local."
        )
    return named(name or "local")


def named(name: str) -> Target:
    if name not in _TARGETS:
        raise TargetError(
            f"There is no target {name!r} in this version.{suggestion(name, _TARGETS)}\n"
            f"  Choose from: {', '.join(_TARGETS)}"
        )
    return _TARGETS[name]()
