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
from remotetune.execution.host.node.installer import Installer
from remotetune.execution.host.node.main import GRACE_SECONDS
from remotetune.execution.host.supervisor.allocators import slurm
from remotetune.execution.host.supervisor.main import conclude
from remotetune.execution.host.system import process_tree, slurm_commands
from remotetune.execution.jobs import failures, protocol, secret_split
from remotetune.execution.jobs.failures import Failure
from remotetune.execution.jobs.protocol import EnvVars, JobState, JobStatus, Spec
from remotetune.execution.storage import atomic
from remotetune.execution.transport import interpreter


def main() -> None:
    folder = Path(sys.argv[1])
    process_tree.adopt_orphans()
    try:
        failure = _submit(folder, pickle.load(sys.stdin.buffer))
    except InstallError as error:
        failure = Failure("install", str(error))
    except (RemoteTuneError, OSError) as error:
        failure = Failure("error", f"it could not be queued. {error}")
    if failure:
        process_tree.end(GRACE_SECONDS)
        (folder / secret_split.PAD).unlink(missing_ok=True)
        with (folder / protocol.LOG).open("ab") as log:
            state = conclude(failure, log)
        state.save(folder / protocol.STATE)


def _submit(folder: Path, env_vars: EnvVars) -> Failure | None:
    packages = Spec.load(folder / protocol.SPEC).packages
    assert packages
    # A warm allocation that admitted the job, and then could not lock its folder, has left these.
    for name in (slurm_commands.NAME, slurm_commands.NUMBER):
        (folder / name).unlink(missing_ok=True)
    installer = Installer(folder.parents[1], packages, env_vars, os.environ)
    while not installer.wait(1):
        # Saved each time, as the sign of life that other login nodes go by.
        JobState(JobStatus.QUEUED, message=protocol.INSTALLING).save(folder / protocol.STATE)
        if (folder / protocol.CANCEL).exists():
            return failures.CANCELLED
    JobState(JobStatus.QUEUED).save(folder / protocol.STATE)
    pad, encrypted = secret_split.split(env_vars)
    (folder / secret_split.PAD).write_bytes(pad)
    command = interpreter.python_command(slurm.__name__, folder)
    printed = slurm_commands.run(
        "sbatch",
        *json.loads((folder / slurm_commands.OPTIONS).read_bytes()),
        *("--parsable", "--export=ALL", f"--job-name={slurm_commands.job_name(folder)}"),
        # The output's name is relative, since sbatch would expand a % in the folder's.
        *(f"--chdir={folder}", f"--output={protocol.SUPERVISOR_LOG}", "--open-mode=append"),
        # The supervisor counts a requeue against the retries, and dequeues when they are spent.
        "--requeue",
        script=f"#!/bin/sh\nexec {shlex.join(command)}\n",
        env={**os.environ, secret_split.VARIABLE: encrypted},
    )
    with atomic.replacing(folder / slurm_commands.NUMBER) as file:
        file.write(printed.split()[-1].partition(";")[0].encode())
    if (folder / protocol.CANCEL).exists():
        slurm_commands.cancel(folder)
    return None
