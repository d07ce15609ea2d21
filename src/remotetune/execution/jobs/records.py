"""The caller's record of each job. It only points to the job, whose state lives on the host."""

import contextlib
import fcntl
import os
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from remotetune.errors import JobNotFoundError, RemoteTuneError, TargetError, suggestion
from remotetune.execution.jobs.protocol import JobState, Message
from remotetune.execution.jobs.warning import warn
from remotetune.execution.storage import atomic
from remotetune.home import home


@dataclass(frozen=True)
class Record(Message):
    id: str
    function: str
    target: str
    accelerator: str
    hosts: int
    python: str
    created: float
    # What the target needs to find the job again.
    location: str
    # For a tuning run: the folder on this machine that receives the output when the value is
    # collected, and that the value's `output` then names.
    deliver_to: str | None


def private_folder(name: str) -> Path:
    """A folder of the home that only this user can enter."""
    folder = home() / name
    try:
        return atomic.private(folder)
    except OSError as error:
        raise TargetError(
            f"Cannot create {folder}: {error.strerror}.\n"
            "  Set REMOTETUNE_HOME to a writable folder."
        ) from None


def new_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}"


def save(record: Record) -> None:
    record.save(private_folder("records") / f"{record.id}.json")


@contextlib.contextmanager
def held(job_id: str) -> Iterator[None]:
    """One process at a time, if the job has a record here and that can be locked."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            file = stack.enter_context((home() / "records" / f"{job_id}.json").open("r+b"))
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def save_ending(job_id: str, state: JobState) -> None:
    """A finished job's state, so that listing it needs no connection to its host."""
    with contextlib.suppress(OSError, TargetError):
        state.save(private_folder("records") / f"{job_id}.ended")


def load_ending(job_id: str) -> JobState | None:
    with contextlib.suppress(OSError, ValueError):
        return JobState.load(home() / "records" / f"{job_id}.ended")
    return None


def save_downloaded(job_id: str, urls: Iterable[str]) -> None:
    """The objects that a job's output came from, so that staging need not search a bucket."""
    with (
        contextlib.suppress(OSError, TargetError),
        atomic.replacing(private_folder("records") / f"{job_id}.downloaded") as file,
    ):
        file.write("\n".join(urls).encode())


def load_downloaded() -> list[str]:
    """Those of all jobs, oldest first."""
    urls = []
    for path in sorted((home() / "records").glob("*.downloaded")):
        with contextlib.suppress(OSError, ValueError):
            urls += path.read_text().splitlines()
    return urls


def remove(job_id: str) -> None:
    for suffix in ("json", "ended", "downloaded"):
        (home() / "records" / f"{job_id}.{suffix}").unlink(missing_ok=True)


def load(job_id: str) -> Record:
    folder = home() / "records"
    path = folder / f"{job_id}.json"
    if not re.fullmatch(r"[\w-]{1,100}", job_id) or not path.is_file():
        known = (path.stem for path in folder.glob("*.json"))
        raise JobNotFoundError(
            f"There is no job {job_id!r} in {home()}.{suggestion(job_id, known)}\n"
            "  `remotetune jobs` lists the known jobs."
        )
    try:
        return Record.from_json(path.read_bytes())
    except (ValueError, TypeError, KeyError) as error:
        raise JobNotFoundError(
            f"The job record {path} is damaged: {error}\n"
            "  Delete it. The job's own folder stays on its target."
        ) from None


def load_all() -> list[Record]:
    found = []
    for path in (home() / "records").glob("*.json"):
        try:
            found.append(load(path.stem))
        except RemoteTuneError as error:
            warn(f"Passing over job {path.stem}. {error}")
    return sorted(found, key=lambda record: record.created)
