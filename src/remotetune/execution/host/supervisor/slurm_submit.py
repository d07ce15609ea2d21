"""On a Slurm login node, apart from the caller: installs a job's packages, then queues the job.

Compute nodes often have no internet, and a bad requirement should not wait for its turn to fail.
"""

import json
import os
import pickle
import shlex
import sys
from pathlib import Path

from remotetune.errors import InstallError, RemoteTuneError
from remotetune.execution import interpreter, protocol, writing
from remotetune.execution.host import descendants, failures, sealing, slurm
from remotetune.execution.host.failures import Failure
from remotetune.execution.host.installer import Installer
from remotetune.execution.host.node import GRACE_SECONDS
from remotetune.execution.host.supervisor import conclude
from remotetune.execution.protocol import JobStatus, Spec, State, Variables


def main() -> None:
    folder = Path(sys.argv[1])
    descendants.adopt_orphans()
    try:
        failure = _submit(folder, pickle.load(sys.stdin.buffer))
    except InstallError as error:
        failure = Failure("install", str(error))
    except (RemoteTuneError, OSError) as error:
        failure = Failure("error", f"it could not be queued. {error}")
    if failure:
        descendants.end(GRACE_SECONDS)
        (folder / sealing.PAD).unlink(missing_ok=True)
        with (folder / protocol.LOG).open("ab") as log:
            state = conclude(failure, log)
        state.save(folder / protocol.STATE)


def _submit(folder: Path, variables: Variables) -> Failure | None:
    packages = Spec.load(folder / protocol.SPEC).packages
    assert packages
    # A warm allocation that admitted the job, and then could not lock its folder, has left these.
    for name in (slurm.NAME, slurm.NUMBER):
        (folder / name).unlink(missing_ok=True)
    installer = Installer(folder.parents[1], packages, variables, os.environ)
    while not installer.wait(1):
        # Saved each time, as the sign of life that other login nodes go by.
        State(JobStatus.QUEUED, message=protocol.INSTALLING).save(folder / protocol.STATE)
        if (folder / protocol.CANCEL).exists():
            return failures.CANCELLED
    State(JobStatus.QUEUED).save(folder / protocol.STATE)
    pad, sealed = sealing.split(variables)
    (folder / sealing.PAD).write_bytes(pad)
    command = interpreter.python_command("remotetune.execution.host.fleets.slurm", folder)
    printed = slurm.run(
        "sbatch",
        *json.loads((folder / slurm.OPTIONS).read_bytes()),
        *("--parsable", "--export=ALL", f"--job-name={slurm.job_name(folder)}"),
        # The output's name is relative, since sbatch would expand a % in the folder's.
        *(f"--chdir={folder}", f"--output={protocol.SUPERVISOR_LOG}", "--open-mode=append"),
        # The supervisor counts a requeue against the retries, and withdraws when they are spent.
        "--requeue",
        script=f"#!/bin/sh\nexec {shlex.join(command)}\n",
        env={**os.environ, sealing.VARIABLE: sealed},
    )
    with writing.replacing(folder / slurm.NUMBER) as file:
        file.write(printed.split()[-1].partition(";")[0].encode())
    if (folder / protocol.CANCEL).exists():
        slurm.cancel(folder)
    return None
