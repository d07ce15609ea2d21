"""Fits the mesh that the settings ask for to the devices that there are."""

from typing import NamedTuple

from remotetune.errors import ConfigError
from remotetune.recipes.sections import MeshConfig

AXES = ("dp", "fsdp", "tp")


class MeshSizes(NamedTuple):
    dp: int
    fsdp: int
    tp: int


def fit(mesh: MeshConfig, devices: int, hosts: int = 1) -> MeshSizes:
    """The sizes within one host of `devices`. Only `dp` spans hosts.

    What the named axes leave over goes to `fsdp`, or to `dp` if `fsdp` is named.
    """
    dp, uneven = divmod(mesh.dp or hosts, hosts)
    named = dp * (mesh.fsdp or 1) * (mesh.tp or 1)
    if uneven or devices % named:
        asked = ", ".join(f"{axis}={size}" for axis, size in mesh if size)
        has = f"{devices} device(s)" + (f" on each of {hosts} hosts" if hosts > 1 else "")
        rule = ", with dp a multiple of the hosts" if hosts > 1 else ""
        raise ConfigError(
            f"The mesh {asked} does not fit {has}.\n"
            f"  Choose sizes whose product divides the devices{rule}, or leave mesh out. "
            "A job with target='simulate' has an accelerator's devices on this machine."
        )
    rest = devices // named
    if mesh.fsdp is None:
        return MeshSizes(dp, rest, mesh.tp or 1)
    return MeshSizes(dp if mesh.dp else rest, mesh.fsdp, mesh.tp or 1)


def check_processes(mesh: MeshConfig, processes: int) -> None:
    """The torch engine has a device for each process."""
    if mesh.dp not in (None, processes):
        raise ConfigError(
            f"mesh.dp is {mesh.dp}, and the torch engine has {processes} process(es), each with "
            f"one device.\n  Pass hosts={mesh.dp}, or start the script with torchrun."
        )
