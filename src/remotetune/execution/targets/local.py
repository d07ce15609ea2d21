"""The `local` target: a subprocess on this machine."""

import os
from pathlib import Path

from remotetune.accelerators import Accelerator
from remotetune.cores import usable_cores
from remotetune.errors import TargetError
from remotetune.execution.host.agent.main import Agent
from remotetune.execution.host.system.hardware import find_chips
from remotetune.execution.jobs import records
from remotetune.execution.jobs.protocol import EnvVars, Spec
from remotetune.execution.packaging.env_vars import machine_settings
from remotetune.execution.targets.base import CPU_ONLY, Placement
from remotetune.execution.targets.hosted import REHEARSE, HostedTarget, matching_chips


class LocalTarget(HostedTarget):
    name = "local"
    is_local = True
    poll_seconds = 0.02

    def __init__(self) -> None:
        self._agent: Agent | None = None

    @property
    def _lead(self) -> Agent:
        if not self._agent:
            home = records.private_folder("jobs").parent
            self._agent = Agent(home, machine_settings() | _library_path())
        return self._agent

    def place(
        self, accelerator: Accelerator | None, hosts: int | None, spot: bool = False
    ) -> Placement:
        if hosts and hosts > 1:
            asked = f"{accelerator.name} on {hosts} hosts" if accelerator else f"{hosts} hosts"
            raise TargetError(f"The job asks for {asked}, and the local target is one.\n{REHEARSE}")
        cores = usable_cores()
        if accelerator and accelerator.kind == "cpu":
            return Placement("cpu", 1, cores, imposed=CPU_ONLY)
        chips = find_chips()
        if accelerator is None:
            return Placement(chips[0].kind, 1, 1) if chips else Placement("cpu", 1, cores)
        matching = matching_chips(chips, accelerator, "this machine (target 'local')")
        visible = {"CUDA_VISIBLE_DEVICES": ",".join(c.id for c in matching[: accelerator.chips])}
        return Placement(
            accelerator.kind, 1, 1, imposed=visible if accelerator.kind == "gpu" else {}
        )

    def _launch(self, location: str, spec: Spec, placement: Placement, variables: EnvVars) -> None:
        if placement.kind != "cpu":  # Local jobs do not queue for chips, and a TPU has one user.
            self._lead.free_chips()
        super()._launch(location, spec, placement, variables)


def _library_path() -> dict[str, str]:
    """PYTHONPATH may be where our own dependencies are. The user's project is kept out of it."""
    entries = [
        os.path.abspath(entry)
        for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep)
        if entry
    ]
    libraries = [entry for entry in entries if any(Path(entry).glob("*.dist-info"))]
    return {"PYTHONPATH": os.pathsep.join(libraries)} if libraries else {}
