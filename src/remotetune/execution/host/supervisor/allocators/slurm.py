"""The batch job on Slurm: a supervisor, which starts a node on each host with srun."""

import contextlib
import os
import sys
from pathlib import Path

from remotetune.errors import TargetError
from remotetune.execution.host.supervisor.allocators.base import AllocatedNode, NodeAllocator, Wait
from remotetune.execution.host.supervisor.main import supervise
from remotetune.execution.host.system import slurm_commands
from remotetune.execution.host.system.rendezvous import LOOPBACK
from remotetune.execution.host.system.slurm_commands import SPARE_SECONDS, fields, run, seconds
from remotetune.execution.jobs import failures, protocol, secret_split
from remotetune.execution.jobs.failures import Failure
from remotetune.execution.jobs.protocol import EnvVars, JobState, Spec

_SRUN = ("srun", "--nodes=1", "--ntasks=1", "--overlap", "--export=ALL", "--mpi=none")
# A job with no timeout takes over an allocation only while this share of its time is left.
_NEARLY_NEW = 0.9


def main() -> None:
    folder = Path(sys.argv[1])
    # An administrator may requeue a job that has ended.
    if not JobState.load(folder / protocol.STATE).finished:
        supervise(folder, secret_split.join(folder), SlurmAllocator())


class SlurmAllocator(NodeAllocator):
    def __init__(self) -> None:
        self._job = os.environ["SLURM_JOB_ID"]
        self._restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))

    def allocate(self, home: Path, spec: Spec, wait: Wait) -> list[AllocatedNode]:
        names = run("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()
        srun = list(_SRUN)
        if cpus := os.environ.get("SLURM_CPUS_PER_TASK"):  # Some versions do not hand it down.
            srun.append(f"--cpus-per-task={cpus}")
        nodes = []
        for name in names[: spec.hosts]:
            node = self._start_node(home, [*srun, f"--nodelist={name}"])
            address = fields("node", name).get("NodeAddr", name) if spec.hosts > 1 else LOOPBACK
            nodes.append(AllocatedNode(node, address))
        return nodes

    def launcher(self) -> list[str]:
        return [*_SRUN, f"--jobid={self._job}", f"--nodelist={os.environ['SLURMD_NODENAME']}"]

    def admit(self, folder: Path, spec: Spec, env_vars: EnvVars) -> bool:
        job = self._shown()
        if job.get("JobState") != "RUNNING" or job.get("PreemptTime", "None") != "None":
            return False
        limit, used = (seconds(job.get(name, "")) for name in ("TimeLimit", "RunTime"))
        if limit - used < (spec.timeout + SPARE_SECONDS if spec.timeout else _NEARLY_NEW * limit):
            return False
        (folder / slurm_commands.NAME).write_text(os.environ["SLURM_JOB_NAME"])
        (folder / slurm_commands.NUMBER).write_text(self._job)
        return True

    def eviction(self, signalled: bool) -> Failure | None:
        if not (job := self._shown()):
            return None
        if self._is_requeued(job):
            return failures.lost("Slurm requeued it, as at a preemption or a node's failure.")
        if job.get("PreemptTime", "None") != "None":
            return failures.lost("Slurm preempted it.")
        if job.get("JobState") == "RUNNING":
            return None
        # While the job is COMPLETING, only the reason tells its endings apart.
        return {
            "TimeLimit": slurm_commands.TIME_LIMIT,
            "NodeDown": failures.lost("one of its nodes failed."),
        }.get(job.get("Reason", ""), slurm_commands.SCANCELLED)

    def requeue(self) -> bool:
        """A partition that cancels what it preempts does not requeue by itself."""
        try:
            if not self._is_requeued(self._shown()):
                run("scontrol", "requeue", self._job)
        except TargetError:
            return False
        return True

    def dequeue(self) -> None:
        if self._is_requeued(self._shown()):
            with contextlib.suppress(TargetError):
                run("scancel", self._job)

    def _shown(self) -> dict[str, str]:
        try:
            return fields("job", self._job)
        except TargetError:
            return {}

    def _is_requeued(self, job: dict[str, str]) -> bool:
        return int(job.get("Restarts", 0)) > self._restarts
