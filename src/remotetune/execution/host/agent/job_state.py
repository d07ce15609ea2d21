"""A job's state: as stored while something runs it, and otherwise inferred from its files."""

import contextlib
import os
import time
from pathlib import Path

from remotetune.execution.host.system import slurm_commands
from remotetune.execution.jobs import failures, protocol, secret_split
from remotetune.execution.jobs.failures import Failure
from remotetune.execution.jobs.protocol import JobState, JobStatus
from remotetune.execution.storage import locks

# Our own conclusion about a job that left no final state. One that appears later overrules it.
_ENDING = "ending.json"


def state(folder: Path, queue: slurm_commands.Queue) -> JobState:
    # The function may have made part of a removed folder anew.
    if not any((folder / name).exists() for name in (protocol.STATE, protocol.SPEC)):
        return failures.removed(str(folder)).as_state()
    if not (folder / protocol.STATE).exists():
        return _unlaunched(folder)
    stored, errors = JobState.load(folder / protocol.STATE), folder / protocol.SUPERVISOR_LOG
    if stored.finished or locks.is_held(errors):
        return stored
    if (folder / _ENDING).exists():
        return JobState.load(folder / _ENDING)
    if (folder / slurm_commands.NUMBER).exists():
        if isinstance(answer := queue.state(folder, stored), JobState):
            return answer
        failure = slurm_commands.ending(answer, began=(folder / protocol.PROGRESS).exists())
    elif (folder / slurm_commands.OPTIONS).exists() and _is_fresh(folder / protocol.STATE):
        return stored  # Another login node is installing, and locks may not reach across.
    elif errors.exists() or (folder / protocol.CANCEL).exists():
        killed = "its supervisor was killed, or the machine restarted. Submit it again."
        failure = Failure("lost", killed)
    else:  # The scheduler has yet to start it.
        return stored
    return give_up(folder, failure)


def give_up(folder: Path, failure: Failure) -> JobState:
    """Conclude a job that nothing runs any more."""
    # Listing the folder makes a network file system look again: it may have ended meanwhile.
    names = os.listdir(folder)
    if (stored := JobState.load(folder / protocol.STATE)).finished:
        return stored
    if protocol.CANCEL in names:
        failure = failures.CANCELLED
    errors = folder / protocol.SUPERVISOR_LOG
    detail = errors.read_text(errors="replace")[-2000:] if errors.exists() else ""
    state = failure.as_state(suffix=f"\n{detail}".rstrip())
    with contextlib.suppress(OSError):  # A full disk may be what ended it.
        (folder / secret_split.PAD).unlink(missing_ok=True)
        state.save(folder / _ENDING)
    return state


def _unlaunched(folder: Path) -> JobState:
    if (folder / protocol.CANCEL).exists():
        return failures.CANCELLED.as_state()
    if _is_fresh(folder):
        return JobState(JobStatus.QUEUED, message=protocol.SUBMITTING)
    return failures.BROKE_OFF.as_state()


def _is_fresh(path: Path) -> bool:
    return time.time() - path.stat().st_mtime < protocol.SILENCE_SECONDS
