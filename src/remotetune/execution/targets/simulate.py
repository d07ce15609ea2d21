"""The `simulate` target: this machine's CPU, shaped like the accelerator."""

import os

from remotetune.accelerators import CPU, Accelerator
from remotetune.cores import usable_cores
from remotetune.env_vars import SIMULATED_DEVICES
from remotetune.errors import TargetError
from remotetune.execution.targets.base import CPU_ONLY, Placement
from remotetune.execution.targets.local import LocalTarget

# Each host is a process that may load a framework of several hundred megabytes.
MAX_HOSTS = 32


class SimulateTarget(LocalTarget):
    name = "simulate"

    def place(self, wanted: Accelerator | None, hosts: int | None, spot: bool = False) -> Placement:
        hosts = hosts or 1
        if hosts > MAX_HOSTS:
            raise TargetError(
                f"The job asks for {hosts} hosts, and simulate starts at most {MAX_HOSTS}.\n"
                "  Try a smaller slice of the same kind."
            )
        share = max(1, usable_cores() // hosts)
        threads = {"OMP_NUM_THREADS": os.getenv("OMP_NUM_THREADS", str(share))} if hosts > 1 else {}
        count = str((wanted or CPU).devices_per_host)
        devices = {"JAX_NUM_CPU_DEVICES": count, SIMULATED_DEVICES: count}
        return Placement("cpu", hosts, share, threads, CPU_ONLY | devices, gang=True)
