"""Asks Slurm's own commands about a job, and tells them what to do with it."""

import math
import re
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path

from remotetune.errors import TargetError
from remotetune.execution.jobs import failures
from remotetune.execution.jobs.failures import Failure
from remotetune.execution.jobs.protocol import JobState, JobStatus

# In the job's folder: sbatch's options, and Slurm's number for the job once it has one.
OPTIONS = "sbatch.json"
NUMBER = "slurm-job"
# For a job that runs in the warm allocation of an earlier one, the name of that.
NAME = "slurm-name"
# Beyond the function's timeout, for its start and its grace period.
SPARE_SECONDS = 120

# Administrators ask that the controller is not polled faster.
_FRESH_SECONDS = 3
_ENDED = {
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "DEADLINE"),
    *("PREEMPTED", "NODE_FAIL", "BOOT_FAIL", "OUT_OF_MEMORY"),
}

TIME_LIMIT = Failure(
    "timeout",
    "it reached Slurm's time limit and was stopped.\n"
    "  Ask for more with timeout, or with ?time=HH:MM:SS in the target.",
)
SCANCELLED = Failure("cancelled", "it was cancelled through Slurm.")


def run(*command: str, script: str = "", env: Mapping[str, str] | None = None) -> str:
    try:
        done = subprocess.run(
            command, input=script, capture_output=True, text=True, errors="replace", env=env
        )
    except FileNotFoundError:
        raise TargetError(
            f"{command[0]} is not on the PATH.\n"
            "  From another machine, name the login node: slurm://user@login/partition. If Slurm "
            "is a module there, load it in ~/.bashrc."
        ) from None
    if done.returncode:
        raise TargetError(f"Slurm says: {done.stderr.strip() or done.stdout.strip()}")
    return done.stdout


def job_name(folder: Path) -> str:
    """Jobs are looked up by name, since Slurm uses its numbers again."""
    inherited = folder / NAME
    return inherited.read_text() if inherited.exists() else f"remotetune-{folder.name}"


def seconds(duration: str) -> float:
    """Of a time as scontrol shows it: `[days-]hours:minutes:seconds`, or a word for no limit."""
    if not (parts := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):(\d+)", duration)):
        return math.inf
    units = (24 * 3600, 3600, 60, 1)
    return sum(int(part or 0) * unit for part, unit in zip(parts.groups(), units, strict=True))


def fields(kind: str, name: str) -> dict[str, str]:
    """What scontrol shows of a job or a node."""
    shown = run("scontrol", "--oneliner", "show", kind, name)
    return dict(reversed(re.findall(r"(?:^| )(\w+)=(\S*)", shown)))


def cancel(folder: Path) -> None:
    name = f"--name={job_name(folder)}"
    run("scancel", name, "--state=PENDING")
    run("scancel", name, "--state=SUSPENDED")
    # A running job's supervisor ends it, so that the function has its grace period.
    run("scancel", name, "--state=RUNNING", "--batch", "--signal=USR1")


class Queue:
    def __init__(self) -> None:
        self._seen: dict[tuple[Path, JobState], tuple[float, list[str]]] = {}

    def state(self, folder: Path, stored: JobState) -> JobState | str:
        """The state of a job that Slurm still holds, or else Slurm's name for how it ended."""
        try:
            status, reason, start = self._entry(folder, stored) or ("", "", "")
        except TargetError:  # A controller that is down has lost no job.
            return stored
        if not status:
            return _accounted(folder)
        if status in _ENDED:
            return status
        if status in ("RUNNING", "COMPLETING"):
            return stored
        why = f"{status.lower()}{f': {reason}' * (reason != 'None')}"
        expected = f", expected to start at {start}" * (status == "PENDING" and start != "N/A")
        number = (folder / NUMBER).read_text()
        return JobState(JobStatus.QUEUED, message=f"Slurm job {number} ({why}{expected})")

    def _entry(self, folder: Path, stored: JobState) -> list[str]:
        """An answer is stale once the job itself has said something new."""
        asked, entry = self._seen.get((folder, stored), (-_FRESH_SECONDS, []))
        if time.monotonic() - asked >= _FRESH_SECONDS:
            options = ("--noheader", "--all", "--states=all", "--format=%T|%r|%S")
            lines = run("squeue", *options, f"--name={job_name(folder)}").splitlines()
            entry = lines[0].split("|") if lines else []
            self._seen[folder, stored] = time.monotonic(), entry
        return entry


def ending(status: str, *, began: bool) -> Failure:
    """For a job that has left the queue with no final state of its own."""
    if status == "TIMEOUT":
        return TIME_LIMIT
    if status == "CANCELLED":
        return SCANCELLED
    if status == "OUT_OF_MEMORY":
        return Failure("memory", "it ran out of memory.\n  Ask for more: ?mem=64G in the target.")
    what = f"Slurm ended it as {status}" if status else "it has left Slurm's queue"
    if began:
        return failures.lost(f"{what}, and it gave no result.")
    return Failure(
        "lost",
        f"{what}, and it never began. Either it was cancelled, or the compute nodes do not see "
        "its folder.\n  Name a folder that they share with ?home=FOLDER in the target.",
    )


def _accounted(folder: Path) -> str:
    options = ("--noheader", "--allocations", "--parsable2", "--format=State")
    try:
        words = run("sacct", *options, f"--jobs={(folder / NUMBER).read_text()}").split()
    except TargetError:  # Not every cluster keeps accounts.
        return ""
    return words[0] if words else ""
