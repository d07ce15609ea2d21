"""The `local` target: a subprocess on this machine."""

import functools
import os
from pathlib import Path

from remotetune.accelerators import Accelerator
from remotetune.cores import usable_cores
from remotetune.errors import TargetError
from remotetune.execution.host.agent.main import Agent
from remotetune.execution.host.system import warm_pool
from remotetune.execution.host.system.hardware import find_chips
from remotetune.execution.jobs import records
from remotetune.execution.jobs.protocol import EnvVars, Spec
from remotetune.execution.packaging.env_vars import machine_settings
from remotetune.execution.targets.base import CPU_ONLY, Placement
from remotetune.execution.targets.hosted import TRY_SIMULATE, HostedTarget, matching_chips


class LocalTarget(HostedTarget):
    name = "local"
    is_local = True
    poll_seconds = 0.02

    @functools.cached_property
    def _head(self) -> Agent:
        return Agent(records.private_folder("jobs").parent, machine_settings() | _library_path())

    def place(self, wanted: Accelerator | None, hosts: int | None, spot: bool = False) -> Placement:
        if hosts and hosts > 1:
            asked = f"{wanted.name} on {hosts} hosts" if wanted else f"{hosts} hosts"
            raise TargetError(
                f"The job asks for {asked}, and the local target is one.\n{TRY_SIMULATE}"
            )
        cores = usable_cores()
        if wanted and wanted.kind == "cpu":
            return Placement("cpu", 1, cores, imposed=CPU_ONLY)
        chips = find_chips()
        if wanted is None:
            return Placement(chips[0].kind, 1, 1) if chips else Placement("cpu", 1, cores)
        matching = matching_chips(chips, wanted, "this machine (target 'local')")
        visible = {"CUDA_VISIBLE_DEVICES": ",".join(c.id for c in matching[: wanted.chips])}
        imposed = visible if wanted.kind == "gpu" else {}
        return Placement(wanted.kind, 1, 1, imposed=imposed)

    def _launch(self, location: str, spec: Spec, placement: Placement, env_vars: EnvVars) -> None:
        if placement.kind != "cpu":  # Local jobs do not queue for chips, and a TPU has one user.
            warm_pool.dismiss(Path(location).parents[1], with_chips=True)
        super()._launch(location, spec, placement, env_vars)


def _library_path() -> dict[str, str]:
    """PYTHONPATH may be where our own dependencies are. The user's project is kept out of it."""
    entries = map(os.path.abspath, filter(None, os.getenv("PYTHONPATH", "").split(os.pathsep)))
    libraries = [entry for entry in entries if any(Path(entry).glob("*.dist-info"))]
    return {"PYTHONPATH": os.pathsep.join(libraries)} if libraries else {}
